use std::borrow::Cow;
use std::collections::HashSet;

use ring::signature::{
    RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, RSA_PKCS1_2048_8192_SHA256, VerificationAlgorithm,
};
use serde_json::json;

use super::{json, required_list};
use crate::payload::{JSON, json as scan};
use crate::provider::certificate::Certificate;
use crate::provider::{
    Answer, Draft, Encoding, Proof, Provider, ProviderError, SignError, TimeFormat, Unverified,
    Verifier, View, made_up,
};
use crate::secrets::Secrets;
use crate::verify::VerifyError;

const NOTIFICATION: &[&str] = &["Message", "MessageId", "Subject", "Timestamp", "TopicArn", "Type"];
const CONFIRMATION: &[&str] =
    &["Message", "MessageId", "SubscribeURL", "Timestamp", "Token", "TopicArn", "Type"];

impl Provider {
    /// Amazon SNS, for these topics only. It needs [no secret](Secrets::none). The handler gets the
    /// `Message`; attributes are unsigned, and are left out. The layer confirms a subscription.
    ///
    /// Raw message delivery has no signature, and is refused.
    ///
    /// # Errors
    ///
    /// If there is no topic, or one is not the ARN of an SNS topic.
    pub fn sns(
        topic_arns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ProviderError> {
        let topic = |arn: String| match origin(&arn) {
            Some(origin) => Ok(Topic { arn, origin }),
            None => Err(ProviderError::Invalid(format!("{arn:?} is not the ARN of an SNS topic"))),
        };
        let topics = required_list("topic_arns", topic_arns)?.into_iter().map(topic);
        Self::builder("sns")
            .verifier(Sns(topics.collect::<Result<_, _>>()?))
            .no_tolerance()
            .no_id()
            .event_type(json("/eventType").or(json("/notificationType")))
            .content_types(&["text/plain", JSON])
            .refuse_with_401()
            .build()
    }
}

struct Sns(Vec<Topic>);

struct Topic {
    arn: String,
    /// The only one that we connect to. A looser pattern would also match an S3 bucket named `sns`.
    origin: String,
}

fn origin(arn: &str) -> Option<String> {
    let ["arn", partition, "sns", region, _, _] = arn.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_region =
        !region.is_empty() && region.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    let ending = if partition == "aws-cn" { ".cn" } else { "" };
    is_region.then(|| format!("https://sns.{region}.amazonaws.com{ending}/"))
}

impl Topic {
    fn has_certificate_at(&self, url: &str) -> bool {
        let file = url.strip_prefix(&self.origin);
        let name =
            file.and_then(|f| f.strip_prefix("SimpleNotificationService-")?.strip_suffix(".pem"));
        name.is_some_and(|name| {
            name.len() <= 100 && name.bytes().all(|b| b.is_ascii_alphanumeric())
        })
    }

    fn made_up_url(&self) -> String {
        format!("{}SimpleNotificationService-madeup.pem", self.origin)
    }
}

fn field<'v>(view: &'v View<'_>, name: &str) -> Result<Cow<'v, str>, VerifyError> {
    let value = view.document().and_then(|envelope| scan::string(envelope.member(name)?));
    value.ok_or_else(|| VerifyError::missing(name))
}

/// With a line break in another field, a stranger's signed text could be cut up to name our topic.
fn message(view: &View<'_>, fields: &[&str]) -> Result<String, VerifyError> {
    let mut message = String::with_capacity(view.body().len());
    for name in fields {
        let value = match field(view, name) {
            Err(_) if *name == "Subject" => continue,
            value => value?,
        };
        if *name != "Message" && value.contains(['\n', '\r']) {
            return Err(VerifyError::Malformed(
                "a signed field other than `Message` has a line break",
            ));
        }
        message.extend([name, "\n", &value, "\n"]);
    }
    Ok(message)
}

fn check_envelope(view: &View<'_>) -> Result<(), VerifyError> {
    if view.header("x-amz-sns-rawdelivery").is_some_and(|raw| raw.eq_ignore_ascii_case("true")) {
        return Err(VerifyError::Malformed(
            "raw message delivery has no signature; turn it off in the subscription",
        ));
    }
    let mut names = HashSet::new();
    match view
        .document()
        .is_some_and(|json| json.members().all(|(name, _)| names.insert(scan::string(name))))
    {
        true => Ok(()),
        false => Err(VerifyError::Malformed("the body is not JSON, or repeats a field")),
    }
}

impl Verifier for Sns {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        check_envelope(&request)?;
        let field = |name: &str| field(request.view, name);
        let (kind, arn, url) = (field("Type")?, field("TopicArn")?, field("SigningCertURL")?);
        let topic = self.0.iter().find(|topic| topic.arn == arn);
        let topic = topic.ok_or_else(|| VerifyError::wrong_receiver("TopicArn"))?;
        let message = match &*kind {
            "Notification" => message(&request, NOTIFICATION)?,
            "SubscriptionConfirmation" | "UnsubscribeConfirmation" => {
                message(&request, CONFIRMATION)?
            }
            _ => return Err(VerifyError::Malformed("the message has an unknown `Type`")),
        };
        let algorithm: &dyn VerificationAlgorithm = match &*field("SignatureVersion")? {
            "1" => &RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
            "2" => &RSA_PKCS1_2048_8192_SHA256,
            _ => {
                return Err(VerifyError::Malformed(
                    "the message has an unknown `SignatureVersion`",
                ));
            }
        };
        let signature = Encoding::Base64.decode_to_vec(&field("Signature")?).unwrap_or_default();
        let signed_at = TimeFormat::Rfc3339.read(&field("Timestamp")?)?;
        request.check_time(signed_at)?;
        if !topic.has_certificate_at(&url) {
            return Err(VerifyError::Malformed(
                "the certificate's URL is not in the topic's region",
            ));
        }
        let certificate = request.keys().get(&url, None, Certificate::from_pem, |_| true).await?;
        certificate.verify(algorithm, message.as_bytes(), &signature, request.now())?;

        let proof = Proof::assert_authentic().signed_at(signed_at).id(field("MessageId")?);
        let proof = proof.event(field("Message")?.into_owned());
        match &*kind {
            "Notification" => Ok(proof),
            // Do not visit this message's URL, because that would subscribe again.
            "UnsubscribeConfirmation" => Ok(proof.handshake(Answer::text(""))),
            _ => match field("SubscribeURL")? {
                url if url.starts_with(&topic.origin) => {
                    Ok(proof.handshake(Answer::text("")).visit(url))
                }
                _ => Err(VerifyError::Malformed("`SubscribeURL` is not in the topic's region")),
            },
        }
    }

    fn sign(&self, draft: &mut Draft, _: &[u8]) -> Result<(), SignError> {
        let (topic, event) = (&self.0[0], str::from_utf8(&draft.body).map_err(SignError::new)?);
        let envelope = json!({
            "Type": "Notification", "MessageId": draft.id, "TopicArn": topic.arn, "Message": event,
            "Timestamp": TimeFormat::Rfc3339.format(draft.time),
            "SignatureVersion": "2", "SigningCertURL": topic.made_up_url(),
        });
        draft.body = envelope.to_string().into();
        let message = message(&draft.view(), NOTIFICATION).map_err(SignError::new)?;
        draft.put(
            &json("/Signature"),
            &Encoding::Base64.encode(&made_up::sign_rs256(message.as_bytes())),
        )
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Ok(made_up::serving(secrets, &self.0[0].made_up_url(), made_up::RSA_CERTIFICATE))
    }
}

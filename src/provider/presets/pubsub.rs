use serde_json::json;

use super::{header, required};
use crate::provider::{
    Binding, Draft, Encoding, Jwt, JwtKeys, Proof, Provider, ProviderError, SignError, Source,
    Unverified, Verifier, View,
};
use crate::secrets::Secrets;
use crate::verify::VerifyError;

impl Provider {
    /// Google Cloud Pub/Sub push, which also carries Google Play's and Gmail's notifications. Give
    /// the subscription's audience, which by default is the endpoint's URL, and its service
    /// account. It needs [no secret](Secrets::none). The handler gets the message's `data`, without
    /// its attributes. If there is no data, it gets the whole `message`.
    ///
    /// The token **does not cover the body**, and lasts an hour. For Google Play, check
    /// `packageName` in the handler, and read the purchase from Google's API.
    ///
    /// # Errors
    ///
    /// If either setting is blank.
    pub fn pubsub(audience: &str, service_account_email: &str) -> Result<Self, ProviderError> {
        let keys = JwtKeys::Jwks("https://www.googleapis.com/oauth2/v3/certs".into());
        let jwt =
            Jwt::new(header("authorization").prefix("Bearer "), keys, Binding::DangerUnsignedBody)
                .claim("iss", ["https://accounts.google.com", "accounts.google.com"])
                .claim("aud", [required("audience", audience)?])
                // Any customer of Google's can get a token for any audience.
                .claim(
                    "email",
                    [required("service_account_email", service_account_email)?.to_lowercase()],
                )
                .claim("email_verified", [true])
                .require("iat")
                .require("exp");
        Self::builder("pubsub")
            .verifier(PubSub(jwt))
            .no_tolerance()
            .no_id()
            .require_verifier_id_scope()
            .event_type(Source::computed(play_notification))
            // A message may have 10 MB, before it is encoded.
            .body_limit(14 << 20)
            .refuse_with_401()
            .build()
    }
}

/// The member that holds Google Play's notification, such as `subscriptionNotification`.
fn play_notification(view: &View<'_>) -> Option<String> {
    view.json("/packageName")?;
    let mut names = view.json_members().map(|(name, _)| name.trim_matches('"'));
    names.find(|name| name.ends_with("Notification")).map(Into::into)
}

struct PubSub(Jwt);

impl Verifier for PubSub {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let proof = self.0.verify(request).await?;
        let id = request.json("/message/messageId").ok_or(VerifyError::Malformed(
            "the body has no `message.messageId`; turn payload unwrapping off in the subscription",
        ))?;
        // An id is unique only within its topic.
        let proof = proof.id(id).id_scope(request.json("/subscription").unwrap_or_default());
        let Some(data) = request.json("/message/data").filter(|data| !data.is_empty()) else {
            return Ok(proof.event(request.raw_json("/message").unwrap_or_default().to_owned()));
        };
        let decoded =
            [Encoding::Base64, Encoding::Base64Url].iter().find_map(|e| e.decode_to_vec(&data));
        Ok(proof.event(decoded.ok_or(VerifyError::Malformed("the data is not base64"))?))
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        let message =
            json!({ "data": Encoding::Base64.encode(&draft.body), "messageId": draft.id });
        draft.body = json!({ "message": message }).to_string().into();
        self.0.sign(draft, secret)
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        self.0.trust_made_up_keys(secrets)
    }
}

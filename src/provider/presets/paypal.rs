use ring::signature::RSA_PKCS1_2048_8192_SHA256;

use super::{json, required};
use crate::provider::certificate::Certificate;
use crate::provider::{
    Draft, Encoding, Proof, Provider, ProviderError, SignError, Source, TimeFormat, Unverified,
    Verifier, made_up,
};
use crate::secrets::Secrets;
use crate::verify::VerifyError;

const FOLDERS: [&str; 2] = [
    "https://api.paypal.com/v1/notifications/certs/",
    "https://api.sandbox.paypal.com/v1/notifications/certs/",
];
const MADE_UP_URL: &str = "https://api.sandbox.paypal.com/v1/notifications/certs/CERT-made-up";

impl Provider {
    /// PayPal, live or sandbox. `webhook_id` is shown beside the webhook in the developer
    /// dashboard, and keeps out other customers' events. It needs [no secret](Secrets::none).
    ///
    /// PayPal signs **only the CRC-32 of the body**. Whoever has seen one delivery can make another
    /// body that passes, so read the order from PayPal's API before you pay out.
    ///
    /// # Errors
    ///
    /// If `webhook_id` is blank.
    pub fn paypal(webhook_id: &str) -> Result<Self, ProviderError> {
        Self::builder("paypal")
            .verifier(PayPal { webhook_id: required("webhook_id", webhook_id)? })
            .no_tolerance()
            .id(json("/id"))
            .event_type(json("/event_type"))
            .keep_headers(&["paypal-transmission-id"])
            .refuse_with_401()
            .build()
    }
}

struct PayPal {
    webhook_id: String,
}

impl PayPal {
    fn message(&self, id: &str, time: &str, body: &[u8]) -> String {
        format!("{id}|{time}|{}|{}", self.webhook_id, crc32fast::hash(body))
    }
}

fn is_paypals(url: &str) -> bool {
    FOLDERS.iter().find_map(|folder| url.strip_prefix(folder)).is_some_and(|name| {
        (1..=100).contains(&name.len())
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    })
}

impl Verifier for PayPal {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let signature = request.required_header("paypal-transmission-sig")?;
        let signature =
            Encoding::Base64.decode_to_vec(&signature).ok_or_else(VerifyError::no_match)?;
        let id = request.required_header("paypal-transmission-id")?;
        let time = request.required_header("paypal-transmission-time")?;
        let signed_at = TimeFormat::Rfc3339.read(&time)?;
        request.check_time(signed_at)?;
        if !request.required_header("paypal-auth-algo")?.eq_ignore_ascii_case("SHA256withRSA") {
            return Err(VerifyError::Malformed("the algorithm is not SHA256withRSA"));
        }
        let url = request.required_header("paypal-cert-url")?;
        if !is_paypals(&url) {
            return Err(VerifyError::Malformed("the certificate's URL is not one of PayPal's"));
        }

        // TLS to PayPal's own host vouches for the certificate, so no authority is pinned.
        let certificate = request.keys().get(&url, None, Certificate::from_pem, |_| true).await?;
        let name = &certificate.common_name;
        if !(name.starts_with("messageverificationcerts.") && name.ends_with(".paypal.com")) {
            return Err(VerifyError::Malformed("the certificate is not for PayPal's webhooks"));
        }
        let message = self.message(&id, &time, request.body());
        certificate.verify(
            &RSA_PKCS1_2048_8192_SHA256,
            message.as_bytes(),
            &signature,
            request.now(),
        )?;
        Ok(Proof::assert_authentic().signed_at(signed_at))
    }

    fn sign(&self, draft: &mut Draft, _: &[u8]) -> Result<(), SignError> {
        let time = TimeFormat::Rfc3339.format(draft.time);
        let signature = made_up::sign_rs256(self.message(&draft.id, &time, &draft.body).as_bytes());
        let headers = [
            ("paypal-transmission-id", &*draft.id.clone()),
            ("paypal-transmission-time", &time),
            ("paypal-transmission-sig", &Encoding::Base64.encode(&signature)),
            ("paypal-auth-algo", "SHA256withRSA"),
            ("paypal-cert-url", MADE_UP_URL),
        ];
        headers.iter().try_for_each(|(name, value)| draft.put(&Source::header(name), value))
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Ok(made_up::serving(secrets, MADE_UP_URL, made_up::RSA_CERTIFICATE))
    }
}

use http::HeaderValue;
use http::header::CONTENT_TYPE;
use sha1::{Digest, Sha1};

use super::{form, required};
use crate::payload::FORM;
use crate::provider::{
    Algorithm, Draft, Encoding, Hash, Proof, Provider, ProviderError, SignError, Unverified,
    Verifier,
};
use crate::secrets::Key;
use crate::verify::VerifyError;

impl Provider {
    /// Braintree. The secret is the private key that belongs to `public_key`. It signs the event,
    /// which is XML: read it from [`VerifiedWebhook::body`](crate::VerifiedWebhook::body).
    ///
    /// # Errors
    ///
    /// If `public_key` is blank.
    pub fn braintree(public_key: &str) -> Result<Self, ProviderError> {
        Self::builder("braintree")
            .verifier(Braintree { public_key: required("public_key", public_key)? })
            .hash_as_id()
            .content_types(&[FORM])
            .generated_secrets()
            .build()
    }
}

struct Braintree {
    public_key: String,
}

fn key(private_key: &[u8]) -> Option<Key> {
    Key::new(Algorithm::Hmac(Hash::Sha1), &Sha1::digest(private_key)).ok()
}

/// The text of the root's own `<kind>`. Elements further down have the same name.
fn kind(xml: &str) -> Option<&str> {
    let mut depth: usize = 0;
    for (tag, text) in xml.split('<').filter_map(|piece| piece.split_once('>')) {
        match tag {
            "kind" if depth == 1 => return Some(text.trim()),
            _ if tag.starts_with('/') => depth = depth.saturating_sub(1),
            _ if tag.starts_with(['?', '!']) || tag.ends_with('/') => {}
            _ => depth += 1,
        }
    }
    None
}

impl Verifier for Braintree {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let field = |name: &str| request.form_field(name).ok_or_else(|| VerifyError::missing(name));
        let (pairs, payload) = (field("bt_signature")?, field("bt_payload")?);
        let ours = pairs
            .split('&')
            .filter_map(|pair| pair.strip_prefix(&self.public_key)?.strip_prefix('|'));
        if ours.clone().next().is_none() {
            return Err(VerifyError::wrong_receiver("bt_signature"));
        }
        // The last line end is signed, and is often lost on the way.
        let verifies = |key: Key| {
            let message = |end: &'static str| [payload.as_bytes().into(), end.as_bytes().into()];
            ["", "\n"].iter().any(|end| key.verifies(&message(end), Encoding::Hex, ours.clone()))
        };
        let found = request.secrets().find(|(_, secret)| key(secret).is_some_and(verifies));
        let proof =
            Proof::assert_authentic().secret_position(found.ok_or_else(VerifyError::no_match)?.0);

        let xml = Encoding::Base64.decode_to_vec(&payload.replace('\n', ""));
        let xml = xml.ok_or(VerifyError::Malformed("`bt_payload` is not base64"))?;
        let kind = kind(&String::from_utf8_lossy(&xml)).map(str::to_owned);
        Ok(kind.into_iter().fold(proof.event(xml), Proof::event_type))
    }

    fn needs_secret(&self) -> bool {
        true
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        let payload = Encoding::Base64.encode(&std::mem::take(&mut draft.body)) + "\n";
        let signature = key(secret).and_then(|key| key.sign(&[payload.as_bytes().into()]));
        let pair =
            format!("{}|{}", self.public_key, Encoding::Hex.encode(&signature.unwrap_or_default()));
        draft.headers.insert(CONTENT_TYPE, HeaderValue::from_static(FORM));
        draft.put(&form("bt_signature"), &pair)?;
        draft.put(&form("bt_payload"), &payload)
    }
}

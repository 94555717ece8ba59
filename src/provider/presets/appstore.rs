use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustls_pki_types::{CertificateDer, UnixTime};
use serde_json::{Value, json};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::{Environment, json, required};
use crate::payload::json::{self as scan, Document};
use crate::provider::certificate::{self, Certificate, ES256};
use crate::provider::jws::{self, Jws};
use crate::provider::{
    Draft, Encoding, Proof, Provider, ProviderError, SignError, Unverified, Verifier, made_up,
};
use crate::runtime::lock;
use crate::secrets::Secrets;
use crate::verify::VerifyError;

/// Apple Root CA - G3, which is valid until 2039.
const ROOT: &str = include_str!("apple-root.pem");

/// Apple's root also vouches for certificates with other purposes. Only these mark the right ones.
const LEAF_EXTENSION: &str = "1.2.840.113635.100.6.11.1";
const INTERMEDIATE_EXTENSION: &str = "1.2.840.113635.100.6.2.1";
/// Code signing. Apple's leaf names no extended usage, but webpki must be given one.
const USAGE: &[u8] = &[43, 6, 1, 5, 5, 7, 3, 3];

/// The members that may name the app. The first that is present counts.
const SECTIONS: [&str; 4] = ["data", "summary", "externalPurchaseToken", "appData"];

/// Chains that have passed, the latest first. A tenant's provider may be made anew for each
/// request.
static CHAINS: Mutex<VecDeque<Arc<Chain>>> = Mutex::new(VecDeque::new());
const MOST_CHAINS: usize = 8;

/// A [`Verifier`] for Apple's App Store Server Notifications V2. [`Provider::appstore`] uses it.
#[derive(Clone, Debug)]
pub struct AppStore {
    bundle_id: String,
    /// `None` in the sandbox, where Apple leaves it out.
    app_apple_id: Option<u64>,
    roots: String,
}

struct Chain {
    /// The JWS header that held it.
    header: String,
    roots: String,
    /// With the dates between which the intermediate is valid too.
    leaf: Certificate,
}

impl Provider {
    /// Apple's App Store Server Notifications V2. It needs [no secret](Secrets::none), and fetches
    /// nothing. The handler gets the decoded `signedPayload`.
    ///
    /// The signature also covers `signedTransactionInfo` and `signedRenewalInfo`, so it is enough
    /// to decode those. Revocation of Apple's certificates is not checked.
    ///
    /// ```
    /// use tower_webhook::{Provider, provider::AppStore};
    ///
    /// let provider = Provider::appstore(AppStore::production("com.example.app", 1234567890)?);
    /// # Ok::<(), tower_webhook::provider::ProviderError>(())
    /// ```
    pub fn appstore(app: AppStore) -> Self {
        let builder = Self::builder("appstore")
            .verifier(app)
            .no_tolerance()
            .id(json("/notificationUUID"))
            .event_type(json("/notificationType"))
            .refuse_with_401();
        super::finish(builder)
    }
}

impl AppStore {
    /// Accepts this app's real purchases only.
    ///
    /// # Errors
    ///
    /// If `bundle_id` is blank.
    pub fn production(bundle_id: &str, app_apple_id: u64) -> Result<Self, ProviderError> {
        Ok(Self { app_apple_id: Some(app_apple_id), ..Self::sandbox(bundle_id)? })
    }

    /// Accepts this app's sandbox purchases only. They cost nothing, so give them a route of their
    /// own.
    ///
    /// # Errors
    ///
    /// If `bundle_id` is blank.
    pub fn sandbox(bundle_id: &str) -> Result<Self, ProviderError> {
        Ok(Self {
            bundle_id: required("bundle_id", bundle_id)?,
            app_apple_id: None,
            roots: ROOT.into(),
        })
    }

    /// Trusts the certificates in `pem` in place of Apple's root.
    ///
    /// # Errors
    ///
    /// If it holds none.
    pub fn roots(self, pem: &str) -> Result<Self, ProviderError> {
        match certificate::from_pem(pem.as_bytes()).is_empty() {
            true => Err(ProviderError::Invalid("`roots` holds no PEM certificate".into())),
            false => Ok(Self { roots: pem.to_owned(), ..self }),
        }
    }

    fn environment(&self) -> &'static str {
        self.app_apple_id.map_or(Environment::Sandbox, |_| Environment::Production).name()
    }

    fn check_app(&self, jws: &Jws<'_>) -> Result<(), VerifyError> {
        let present =
            |name: &&'static str| Some((*name, jws.claims.raw(name).filter(|raw| *raw != "null")?));
        let (name, section) = SECTIONS.iter().find_map(present).unwrap_or_default();
        let section = Document::scan(section.as_bytes().into())
            .ok_or_else(|| VerifyError::missing("data"))?;
        let text = |name: &str| scan::string(section.member(name)?);
        let environment = match name {
            "externalPurchaseToken" => {
                let is_sandbox =
                    text("externalPurchaseId").is_some_and(|id| id.starts_with("SANDBOX"));
                Some(
                    if is_sandbox { Environment::Sandbox } else { Environment::Production }
                        .name()
                        .into(),
                )
            }
            _ => text("environment"),
        };
        let app_id = section.member("appAppleId").and_then(|id| id.parse().ok());
        let checks = [
            ("bundleId", text("bundleId").as_deref() == Some(&*self.bundle_id)),
            ("environment", environment.as_deref() == Some(self.environment())),
            ("appAppleId", self.app_apple_id.is_none() || app_id == self.app_apple_id),
        ];
        let wrong = checks.iter().find(|(_, is_ours)| !is_ours);
        wrong.map_or(Ok(()), |(name, _)| Err(VerifyError::wrong_receiver(name)))
    }

    fn chain(&self, jws: &Jws<'_>, time: SystemTime) -> Result<Arc<Chain>, VerifyError> {
        let is_same = |chain: &&Arc<Chain>| chain.header == jws.header && chain.roots == self.roots;
        if let Some(chain) = lock(&CHAINS).iter().find(is_same) {
            return Ok(Arc::clone(chain));
        }
        let header = jws.decode_header()?;
        if header.text("alg").as_deref() != Some("ES256") {
            return Err(VerifyError::Malformed("the payload's algorithm is not ES256"));
        }
        let leaf = header.raw("x5c").and_then(|x5c| self.check_chain(x5c, time)).ok_or(
            VerifyError::Malformed(
                "the certificates are not Apple's for the App Store, or have expired",
            ),
        )?;
        Ok(Arc::new(Chain { header: jws.header.to_owned(), roots: self.roots.clone(), leaf }))
    }

    /// The third certificate is the sender's idea of the root, and counts for nothing.
    fn check_chain(&self, x5c: &str, time: SystemTime) -> Option<Certificate> {
        let [leaf, intermediate, _]: [String; 3] = serde_json::from_str(x5c).ok()?;
        let decode = |text: &str| Encoding::Base64.decode_to_vec(text).map(CertificateDer::from);
        let (leaf, intermediate) = (decode(&leaf)?, [decode(&intermediate)?]);
        let roots = certificate::from_pem(self.roots.as_bytes());
        let roots: Vec<CertificateDer<'_>> = roots.into_iter().map(Into::into).collect();
        let anchors: Vec<_> =
            roots.iter().filter_map(|r| webpki::anchor_from_trusted_cert(r).ok()).collect();
        let has_intermediate =
            |path: &VerifiedPath<'_>| match path.intermediate_certificates().count() {
                1 => Ok(()),
                _ => Err(webpki::Error::UnknownIssuer),
            };
        EndEntityCert::try_from(&leaf)
            .ok()?
            .verify_for_usage(
                webpki::ALL_VERIFICATION_ALGS,
                &anchors,
                &intermediate,
                UnixTime::since_unix_epoch(time.duration_since(SystemTime::UNIX_EPOCH).ok()?),
                KeyUsage::required_if_present(USAGE),
                None,
                Some(&has_intermediate),
            )
            .ok()?;

        let marked = |der: &[u8], id: &str| {
            Certificate::from_der(der).filter(|c| c.extensions.iter().any(|e| e == id))
        };
        let mut leaf = marked(&leaf, LEAF_EXTENSION)?;
        let intermediate = marked(&intermediate[0], INTERMEDIATE_EXTENSION)?;
        leaf.valid_from = leaf.valid_from.max(intermediate.valid_from);
        leaf.valid_until = leaf.valid_until.min(intermediate.valid_until);
        Some(leaf)
    }
}

fn remember(chain: Arc<Chain>) {
    let mut chains = lock(&CHAINS);
    if !chains.iter().any(|known| Arc::ptr_eq(known, &chain)) {
        chains.push_front(chain);
        chains.truncate(MOST_CHAINS);
    }
}

impl Verifier for AppStore {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let token =
            request.json("/signedPayload").ok_or_else(|| VerifyError::missing("signedPayload"))?;
        let jws = Jws::parse(&token)?;
        self.check_app(&jws)?;
        // As in Apple's library, the certificates must have been valid when the payload was signed.
        let signed_at =
            jws.claims.time("signedDate", Duration::from_millis(1))?.unwrap_or(request.now());
        request.check_time(signed_at)?;
        let chain = self.chain(&jws, signed_at)?;
        chain.leaf.verify(ES256, jws.signed, &jws.signature, signed_at)?;
        remember(chain);
        Ok(Proof::assert_authentic().signed_at(signed_at).event(jws.claims.0.text().to_owned()))
    }

    /// Adds what the payload lacks to name this app.
    fn sign(&self, draft: &mut Draft, _: &[u8]) -> Result<(), SignError> {
        let mut payload: Value = serde_json::from_slice(&draft.body).map_err(SignError::new)?;
        let section = SECTIONS.iter().find(|name| !payload[name].is_null()).unwrap_or(&"data");
        let since = draft.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let not_an_object = || SignError::new("the payload and its `data` must be JSON objects");
        let members = payload.as_object_mut().ok_or_else(not_an_object)?;
        members.entry("signedDate").or_insert(json!(since.as_millis() as u64));
        members.entry("notificationUUID").or_insert(json!(draft.id));
        let app = members
            .entry(*section)
            .or_insert(json!({}))
            .as_object_mut()
            .ok_or_else(not_an_object)?;
        app.entry("bundleId").or_insert(json!(self.bundle_id));
        app.entry("environment").or_insert(json!(self.environment()));
        app.entry("appAppleId").or_insert(json!(self.app_apple_id));

        let chain = certificate::from_pem(made_up::CHAIN.as_bytes());
        let chain: Vec<String> = chain.iter().map(|der| Encoding::Base64.encode(der)).collect();
        let header = json!({ "alg": "ES256", "x5c": chain });
        let token = jws::write(&header, payload.to_string().as_bytes(), made_up::sign_es256);
        draft.body = json!({ "signedPayload": token }).to_string().into();
        Ok(())
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        let root = &made_up::CHAIN[made_up::CHAIN.rfind("-----BEGIN").unwrap_or_default()..];
        let trusting = Self { roots: root.to_owned(), ..self.clone() };
        let provider = secrets.provider().to_builder().verifier(trusting).build();
        Secrets::none(provider.map_err(SignError::new)?).map_err(SignError::new)
    }
}

use tower_webhook::secrets::{SecretError, SecretProblem};
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, Secrets, WebhookLayer};

use crate::support::{OTHER_SECRET, SECRET, delivery, recording, send};

async fn accepts(secrets: Secrets, signer: &Signer) -> bool {
    send(&recording(WebhookLayer::new(secrets)).0, signer.sign("/", "{}").unwrap()).await.status
        == 200
}

fn problem(provider: Provider, secret: &str) -> SecretProblem {
    match Secrets::new(provider, [secret]) {
        Err(SecretError::Invalid { problem, .. }) => problem,
        other => panic!("{secret:?} gave {other:?}"),
    }
}

#[tokio::test]
async fn a_secret_works_however_it_was_pasted() {
    let key = SECRET.strip_prefix("whsec_").unwrap();
    for pasted in [
        format!("{SECRET}\n"),
        format!("{SECRET}\r\n"),
        format!("  {SECRET} "),
        format!("\u{feff}{SECRET}\u{a0}"),
        key.to_owned(),
        SECRET.trim_end_matches('=').to_owned(),
        format!("v1,{SECRET}"),
        format!("{OTHER_SECRET}, {SECRET},"),
        format!("\"{SECRET}\""),
        format!("'{OTHER_SECRET},{SECRET}'"),
    ] {
        let secrets = Secrets::new(Provider::standard(), [&pasted]).unwrap();
        assert!(accepts(secrets, &crate::support::signer()).await, "{pasted:?}");
    }
}

#[test]
fn no_input_yields_an_empty_key() {
    for provider in Provider::presets() {
        for blank in ["", " ", "\n"] {
            assert_eq!(problem(provider.clone(), blank), SecretProblem::Empty, "{provider}");
        }
        assert!(Secrets::exact(provider.clone(), [""]).is_err());
        assert_eq!(Secrets::new(provider, [""; 0]).unwrap_err(), SecretError::NoSecrets);
    }
    for provider in
        [Provider::standard(), Provider::stripe(), Provider::polar(), Provider::gitlab()]
    {
        assert_eq!(problem(provider.clone(), "whsec_"), SecretProblem::Empty);
        assert_eq!(problem(provider.clone(), "whsec_???"), SecretProblem::Placeholder);
        assert_eq!(problem(provider, "whsec_AAAA whsec_BBBB"), SecretProblem::InnerSpace);
    }
    assert_eq!(problem(Provider::standard(), ","), SecretProblem::Empty);
    assert_eq!(problem(Provider::standard(), "whsec_a!b"), SecretProblem::NotBase64);
    assert_eq!(problem(Provider::adyen(), "xyz"), SecretProblem::NotHex);
    assert_eq!(problem(Provider::discord(), "abcd"), SecretProblem::NotAPublicKey);
    assert_eq!(problem(Provider::discord(), &"00".repeat(32)), SecretProblem::NotAPublicKey);
}

#[test]
fn errors_name_the_place_and_not_the_value() {
    let error = Secrets::new(Provider::standard(), [SECRET, "whsec_hunter2!"]).unwrap_err();
    assert_eq!(error.to_string(), "webhook secret 2 is not valid base64");
    assert!(format!("{error:?}").contains(&error.to_string()));
    let error = Secrets::from_env(Provider::standard(), "NO_SUCH_VARIABLE").unwrap_err();
    assert_eq!(error, SecretError::Unset("NO_SUCH_VARIABLE".into()));
    // Cargo sets this one, to `tower-webhook`.
    let error = Secrets::from_env(Provider::standard(), "CARGO_PKG_NAME").unwrap_err();
    assert_eq!(error.to_string(), "webhook secret 1 (in CARGO_PKG_NAME) is not valid base64");
}

#[test]
fn an_api_key_is_told_from_a_signing_secret() {
    for (provider, key, place) in [
        (Provider::stripe(), "sk_test_x", "Workbench"),
        (Provider::stripe(), "pk_test_x", "Workbench"),
        (Provider::slack(), "xoxb-x", "Basic Information"),
    ] {
        let message = Secrets::new(provider, [key]).unwrap_err().to_string();
        assert!(message.contains("API key") && message.contains(place), "{message}");
    }
}

#[tokio::test]
async fn a_chosen_secret_keeps_its_commas_and_can_be_exact() {
    let signer = |secret: &str| Signer::new(&Secrets::exact(Provider::github(), [secret]).unwrap());
    let pasted = |secret: &str| Secrets::new(Provider::github(), [secret]).unwrap();
    assert!(accepts(pasted("a,b\n"), &signer("a,b")).await);
    assert!(!accepts(pasted("a,b"), &signer("a")).await);
    assert!(!accepts(pasted("ends "), &signer("ends ")).await);
    assert!(accepts(signer("ends ").secrets().clone(), &signer("ends ")).await);
    assert_eq!(problem(Provider::github(), "\"quoted\""), SecretProblem::Quoted);

    let both = Secrets::from_env_vars(Provider::github(), ["CARGO_PKG_VERSION", "CARGO_PKG_NAME"]);
    assert!(accepts(both.unwrap(), &signer("tower-webhook")).await);
}

#[tokio::test]
async fn rotation_needs_no_restart_and_shows_which_secret_matched() {
    let secrets = Secrets::new(Provider::standard(), [SECRET]).unwrap();
    let (app, seen) = recording(WebhookLayer::new(secrets.clone()));
    let new = Signer::new(&Secrets::new(Provider::standard(), [OTHER_SECRET]).unwrap());
    let statuses = async || {
        [
            send(&app, new.sign("/", "{}").unwrap()).await.status,
            send(&app, delivery("1", "{}")).await.status,
        ]
    };
    assert_eq!(statuses().await, [400, 200]);
    secrets.replace([OTHER_SECRET, SECRET]).unwrap();
    assert_eq!(statuses().await, [200, 200]);
    secrets.replace([""]).unwrap_err();
    assert_eq!(statuses().await, [200, 200], "a failed replacement changes nothing");
    secrets.replace([OTHER_SECRET]).unwrap();
    assert_eq!(statuses().await, [200, 400]);

    let positions: Vec<_> =
        seen.all().iter().map(|webhook| webhook.secret_position().unwrap()).collect();
    assert_eq!(positions, [1, 1, 2, 1, 2, 1]);
}

#[tokio::test]
async fn a_public_key_may_be_a_pem() {
    let vector =
        crate::vectors::Vector::all().into_iter().find(|v| v.provider == "sendgrid").unwrap();
    let key = &vector.secret;
    let pem = format!(
        "-----BEGIN PUBLIC KEY-----\r\n{}\r\n{}\r\n-----END PUBLIC KEY-----\r\n",
        &key[..64],
        &key[64..]
    );
    let layer = WebhookLayer::new(Secrets::new(Provider::sendgrid(), [pem]).unwrap());
    assert_eq!(send(&recording(layer).0, vector.request()).await.status, 200);
}

#[test]
fn a_generated_secret_that_is_too_short_is_refused_unless_exact() {
    let fifteen_bytes = "whsec_AAAAAAAAAAAAAAAAAAAA";
    for provider in
        [Provider::standard(), Provider::polar(), Provider::gitlab(), Provider::stripe()]
    {
        assert_eq!(problem(provider.clone(), "whsec_TODO"), SecretProblem::TooShort, "{provider}");
        assert!(Secrets::exact(provider, ["whsec_TODO"]).is_ok());
    }
    for secret in [fifteen_bytes, "changeme"] {
        assert_eq!(problem(Provider::standard(), secret), SecretProblem::TooShort);
    }
    assert!(Secrets::new(Provider::standard(), [format!("{fifteen_bytes}AA")]).is_ok());
    assert!(Secrets::new(Provider::github(), ["whsec_TODO"]).is_ok(), "its user chose it");
}

fn from_file(provider: Provider, text: &str) -> Result<Secrets, SecretError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Secrets::from_file(provider, &file)
}

#[tokio::test]
async fn a_file_gives_its_secrets_and_no_other_keys() {
    for provider in
        [Provider::stripe(), Provider::standard(), Provider::github(), Provider::gitlab()]
    {
        for text in [
            format!("# live\n{OTHER_SECRET}\n\n#\n{SECRET}"),
            format!("\u{feff}# live, then old\r\n  {OTHER_SECRET} \r\n{SECRET}\r\n"),
        ] {
            let secrets = from_file(provider.clone(), &text).unwrap();
            assert!(format!("{secrets:?}").contains("[2 redacted]"), "{provider}: {text:?}");
            let signer = Signer::new(&Secrets::new(provider.clone(), [SECRET]).unwrap());
            assert!(accepts(secrets, &signer).await, "{provider}: {text:?}");
        }
    }
    let commented = format!("#{OTHER_SECRET}\n{SECRET} # live");
    assert!(format!("{:?}", from_file(Provider::stripe(), &commented)).contains("[1 redacted]"));
    assert!(
        from_file(Provider::github(), "#old\nnew").unwrap_err().to_string().contains("comment")
    );
}

#[test]
fn what_is_not_a_secret_is_named() {
    use SecretProblem::*;
    let (stripe, github) = (Provider::stripe, Provider::github);
    for (provider, text, expected) in [
        (stripe(), format!("{SECRET}|{OTHER_SECRET}"), Separator),
        (Provider::standard(), format!("{SECRET};{OTHER_SECRET}"), Separator),
        (stripe(), format!("{SECRET}:{OTHER_SECRET}"), Separator),
        (stripe(), format!(r#"["{SECRET}"]"#), Separator),
        (stripe(), format!("live\n{SECRET}"), TooShort),
        (stripe(), format!("export STRIPE_SECRET={SECRET}"), Assignment),
        (stripe(), format!("secret={SECRET}"), Assignment),
        (stripe(), "#live".into(), Comment),
        (stripe(), "${STRIPE_SECRET}".into(), Placeholder),
        (github(), "{{ secrets.HOOK }}".into(), Placeholder),
        (github(), "WEBHOOK_SECRETS=hunter2".into(), Assignment),
        (github(), "# live".into(), Comment),
        (github(), "hunter2 # live".into(), Comment),
        (github(), "one\ntwo".into(), LineBreak),
    ] {
        assert_eq!(problem(provider, &text), expected, "{text:?}");
    }
    for chosen in ["#1|a;b[c]", "QUJD=", "a=b"] {
        assert!(Secrets::new(github(), [chosen]).is_ok(), "{chosen}");
    }
}

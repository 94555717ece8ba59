//! Configuration that compiles, and that would silently drop, repeat or destroy events.

use tower_webhook::inbox::{Action, Attempt, Bulk, Filter, InboxQuery};
use tower_webhook::provider::{Binding, Encoding, Jwt, JwtKeys, Source};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::{Signer, event};
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::log::Log;
use crate::support::*;

#[test]
fn patterns_that_match_no_type_are_refused_at_startup() {
    let check_pattern = |pattern: &'static str| {
        let in_layer = std::panic::catch_unwind(|| layer().event_types([pattern])).is_ok();
        let in_handlers = std::panic::catch_unwind(|| {
            let handler = async |_: VerifiedWebhook, _: Attempt<MemoryStore>, ()| anyhow::Ok(());
            Inbox::new("test", MemoryStore::new()).handlers(()).on(pattern, handler).event_types()
        });
        [in_layer, in_handlers.is_ok()]
    };
    for invalid in ["*.created", "a.*.b", "a,b", "a, b", "a;b", "a|b", "a\nb", "a.x b.y", "[\"a\"]"]
    {
        assert_eq!(check_pattern(invalid), [false; 2], "{invalid:?}");
    }
    for valid in ["*", " Invoice.* ", "Push Hook", "orders/create\r\n", "jira:issue_created"] {
        assert_eq!(check_pattern(valid), [true; 2], "{valid:?}");
    }
}

#[tokio::test]
async fn an_irreversible_bulk_action_refuses_an_empty_filter() {
    let store = MemoryStore::new();
    Inbox::new("test", store.clone()).import([event("{}").id("1")]).await.unwrap();
    for action in [Action::Erase, Action::ReplayRepeatingEffects] {
        let mut bulk = Bulk::new(action, Filter { limit: 7, ..Filter::default() });
        let error = bulk.next_batch(&store).await.unwrap_err().to_string();
        assert!(error.contains("matches every event"), "{error}");
        bulk.preview(&store).await.unwrap_err();
    }
    assert_eq!(store.detail(1).await.unwrap().unwrap().event.body, "{}");

    Bulk::all_events(Action::Erase).next_batch(&store).await.unwrap();
    assert!(find(&store, "1").await.unwrap().erased);
}

#[tokio::test]
async fn an_id_is_read_through_array_indexes_and_a_missing_id_is_logged() {
    let log = Log::default();
    let _log = tracing::subscriber::set_default(log.subscriber());
    let provider = Provider::builder("indexed")
        .signature(Source::header("x-signature"), Encoding::Hex)
        .id(Source::json("/entry/1/id"));
    let signer = Signer::generate(provider.build().unwrap()).unwrap();
    let store = MemoryStore::new();
    let app =
        inbox_app(&Inbox::new("test", store.clone()), WebhookLayer::new(signer.secrets().clone()));
    let body = r#"{"entry":[{"id":"a"},{"id":"b"}]}"#;
    for expected in [FIRST_TIME, DUPLICATE] {
        assert_eq!(send(&app, signer.sign("/hook", body).unwrap()).await.body, expected);
    }
    assert!(find(&store, "b").await.is_some() && !log.take().contains("has no id"));

    let without_id =
        Provider::builder("indexed").signature(Source::header("x-signature"), Encoding::Hex);
    let secret = tower_webhook::Secrets::generate().unwrap();
    let create_secrets =
        |provider: Provider| tower_webhook::Secrets::new(provider, [&secret]).unwrap();
    let signer = Signer::new(&create_secrets(without_id.clone().no_id().build().unwrap()));
    let secrets = create_secrets(without_id.id(Source::json("/entry/2/id")).build().unwrap());
    let app = inbox_app(&Inbox::new("test", store), WebhookLayer::new(secrets));
    assert_eq!(send(&app, signer.sign("/hook", body).unwrap()).await.status, 200);
    let text = log.take();
    assert!(text.contains("has no id") && text.contains("/entry/2/id"), "{text}");
}

#[tokio::test]
async fn a_url_claim_needs_no_further_setting() {
    let binding = Binding::BodyHash("sha256", Encoding::Hex);
    let jwt = Jwt::new(Source::header("x-token"), JwtKeys::Secret, binding).url_claim("sub");
    let signer =
        Signer::generate(Provider::builder("acme").verifier(jwt).no_id().build().unwrap()).unwrap();
    let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()));
    let mut request = signer.sign("https://example.com/hook", "{}").unwrap();
    assert_eq!(send(&app, request.clone()).await.status, 200);
    *request.uri_mut() = "https://example.com/other".parse().unwrap();
    assert_eq!(send(&app, request).await.refusal(), (400, "no-match"));
}

#[tokio::test]
async fn rules_read_the_request_headers_for_each_item_of_a_batch() {
    let store = MemoryStore::new();
    let read_shop =
        |event: &VerifiedWebhook| Some(event.headers().get("x-shop")?.to_str().ok()?.to_owned());
    let signer = Signer::generate(Provider::sendgrid()).unwrap();
    let inbox = Inbox::new("test", store.clone()).lane(read_shop);
    let app = inbox_app(&inbox, WebhookLayer::new(signer.secrets().clone()));
    let request = signer.sign("/hook", r#"[{"sg_event_id":"a"},{"sg_event_id":"b"}]"#).unwrap();
    assert_eq!(send(&app, with_header(request, "x-shop", "acme")).await.status, 200);
    for number in [1, 2] {
        let stored = store.detail(number).await.unwrap().unwrap().event;
        assert_eq!((stored.lane.as_str(), stored.headers.contains("x-shop")), ("acme", false));
    }
}

#[tokio::test]
async fn a_rule_reaches_a_route_that_was_built_earlier() {
    let inbox = Inbox::new("test", MemoryStore::new());
    let earlier = inbox_app(&inbox, layer());
    let own_key = inbox_app(&inbox.clone().key(|event| Some(event.id().into())), layer());
    assert_eq!(send(&earlier, delivery("0", "{}")).await.body, FIRST_TIME);

    let _inbox = inbox.key(|_| Some("one order".into()));
    for (id, expected) in [("1", FIRST_TIME), ("2", DUPLICATE)] {
        assert_eq!(send(&earlier, delivery(id, "{}")).await.body, expected);
        assert_eq!(send(&own_key, delivery(id, "{}")).await.body, FIRST_TIME);
    }
}

//! An HTTPS server on loopback, with a certificate for `localhost`.

use std::sync::Arc;

use axum::Router;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::{TlsAcceptor, rustls};

pub const CERTIFICATE: &[u8] = include_bytes!("../data/localhost.der");

pub async fn serve_tls(app: Router) -> u16 {
    #[allow(deprecated, reason = "it is the provider that the tests have")]
    let provider = rustls::crypto::ring::default_provider();
    provider.clone().install_default().ok();
    let key = PrivateKeyDer::Pkcs8(include_bytes!("../data/localhost-key.der")[..].into());
    let config = rustls::ServerConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = TlsAcceptor::from(Arc::new(
        config.with_single_cert(vec![CERTIFICATE.into()], key).unwrap(),
    ));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (handshake, service) = (tls.accept(socket), TowerToHyperService::new(app.clone()));
            tokio::spawn(async move {
                let socket = TokioIo::new(handshake.await.ok()?);
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(socket, service)
                    .await
                    .ok()
            });
        }
    });
    port
}

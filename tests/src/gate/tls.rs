//! The function URL over TLS on loopback, since the API server calls a webhook in no other way.

use std::{io, net::SocketAddr, sync::Arc};

use axum::{Router, extract::State, serve::Listener};
use http::{StatusCode, Uri, header::CONTENT_TYPE};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

use super::Gate;
use crate::kubernetes::certificates;

impl Gate {
    /// Serves for as long as the runtime lasts. Gives what the output `GateUrl` would be, and its authority in PEM.
    pub async fn serve(&self) -> (String, String) {
        let [authority, certificate, key] = certificates().expect("certificates");
        let certificate = CertificateDer::from_pem_slice(certificate.as_bytes()).expect("a certificate");
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).expect("a key");
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate], key))
            .expect("a TLS configuration");
        let listener =
            Tls(TcpListener::bind("127.0.0.1:0").await.expect("a free port"), Arc::new(config).into());
        let url = format!("https://{}/", listener.local_addr().expect("an address"));

        let call = async |State(gate): State<Self>, uri: Uri, body: String| {
            let (status, body) = gate.post(uri.path(), &body).await;
            (StatusCode::from_u16(status).expect("a status"), [(CONTENT_TYPE, "application/json")], body)
        };
        tokio::spawn(
            axum::serve(listener, Router::new().fallback(call).with_state(self.clone())).into_future(),
        );
        (url, authority)
    }
}

struct Tls(TcpListener, TlsAcceptor);

impl Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, address) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.0.local_addr()
    }
}

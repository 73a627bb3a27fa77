//! A test certificate authority, and a TLS client that trusts it.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{RawConnection, TempDirectory, WAIT_TIMEOUT};

pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDirectory,
}

impl TestCa {
    /// Writes the CA certificate to `ca.pem` in `directory`.
    pub fn new(directory: &TempDirectory) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        directory.write_file("ca.pem", issuer.pem());
        Self { issuer, directory: directory.clone() }
    }

    /// Issues a certificate for the host `name`, and returns the certificate's path and the key's path.
    pub fn issue_certificate(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        let write_pem = |extension, pem| {
            self.directory.write_file(&format!("{name}.{extension}"), pem).display().to_string()
        };
        (write_pem("crt", certificate.pem()), write_pem("key", key.serialize_pem()))
    }

    /// Issues a certificate for `name`, and returns an inline TOML table with `cert_file` and `key_file`.
    pub fn issue_certificate_as_toml(&self, name: &str) -> String {
        let (certificate, key) = self.issue_certificate(name);
        format!("{{ cert_file = {certificate:?}, key_file = {key:?} }}")
    }

    pub fn build_client_config(&self) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }

    /// Connects to `address`, sends `proxy_header` in plaintext, and performs a TLS handshake for
    /// `server_name`.
    pub fn connect(
        &self,
        address: SocketAddr,
        server_name: &str,
        proxy_header: &str,
    ) -> std::io::Result<RawConnection> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        std::io::Write::write_all(&mut stream, proxy_header.as_bytes())?;
        let mut tls = ClientConnection::new(
            Arc::new(self.build_client_config()),
            server_name.to_owned().try_into().unwrap(),
        )
        .unwrap();
        tls.complete_io(&mut stream)?;
        Ok(RawConnection::new(StreamOwned::new(tls, stream)))
    }
}

//! TLS 1.3 with no certificates.
//!
//! The acceptor shows a key that it made for this connection, and the dialer takes any. What
//! authenticates both is the proof of the token, which covers the session's exported secret: a
//! relay has two sessions, and cannot carry a proof from one to the other.
//!
//! Nothing is shared between connections, so a fork finds no lock held.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{kx_group, sign};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, PeerIncompatible,
    ServerConfig, ServerConnection, SignatureScheme, SupportedCipherSuite,
};

use super::suites::{AES, CHACHA};

pub(super) fn provider() -> CryptoProvider {
    let mut cipher_suites = Vec::from([&AES, &CHACHA].map(SupportedCipherSuite::Tls13));
    if !has_aes_instructions() {
        cipher_suites.reverse();
    }
    #[allow(deprecated, reason = "it has no post-quantum key exchange, as the manual says")]
    let ring = rustls::crypto::ring::default_provider();
    CryptoProvider { cipher_suites, kx_groups: vec![kx_group::X25519], ..ring }
}

fn has_aes_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("aes");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

pub(super) fn client(provider: CryptoProvider) -> Result<Connection, Error> {
    let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(ClientConnection::new(config.into(), Ipv4Addr::UNSPECIFIED.into())?.into())
}

pub(super) fn server(provider: CryptoProvider) -> Result<Connection, Error> {
    let pkcs8 = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
        .map_err(|_| Error::FailedToGetRandomBytes)?;
    let key = sign::any_eddsa_type(&pkcs8.as_ref().into())?;
    let public = Vec::from_iter(key.public_key().map(|it| it.to_vec().into()));
    let identity = AlwaysResolvesServerRawPublicKeys::new(CertifiedKey::new(public, key).into());
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    // So AES is chosen only if both ends have instructions for it.
    config.ignore_client_order = !has_aes_instructions();
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(ServerConnection::new(config.into())?.into())
}

#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

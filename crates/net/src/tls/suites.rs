//! rustls's cipher suites, with one more check.
//!
//! rustls authenticates the type and version that an encrypted record's header should have, and
//! not those that it has. They carry nothing, but no byte is to be changed unnoticed.

use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    Tls13AeadAlgorithm, UnsupportedOperationError,
};
use rustls::crypto::ring::cipher_suite::{
    TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256,
};
use rustls::{
    ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, SupportedCipherSuite,
    Tls13CipherSuite,
};

pub(super) static AES: Tls13CipherSuite = suite(&Strict(tls13(TLS13_AES_128_GCM_SHA256)));
pub(super) static CHACHA: Tls13CipherSuite = suite(&Strict(tls13(TLS13_CHACHA20_POLY1305_SHA256)));

const fn tls13(suite: SupportedCipherSuite) -> &'static Tls13CipherSuite {
    match suite {
        SupportedCipherSuite::Tls13(suite) => suite,
        #[allow(unreachable_patterns, reason = "a user's crate may turn TLS 1.2 on")]
        _ => unreachable!(),
    }
}

const fn suite(strict: &'static Strict<&Tls13CipherSuite>) -> Tls13CipherSuite {
    let common = CipherSuiteCommon { ..strict.0.common };
    Tls13CipherSuite { common, aead_alg: strict, ..*strict.0 }
}

struct Strict<T>(T);

impl Tls13AeadAlgorithm for Strict<&Tls13CipherSuite> {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.0.aead_alg.encrypter(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Box::new(Strict(self.0.aead_alg.decrypter(key, iv)))
    }

    fn key_len(&self) -> usize {
        self.0.aead_alg.key_len()
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

impl MessageDecrypter for Strict<Box<dyn MessageDecrypter>> {
    fn decrypt<'a>(
        &mut self,
        record: InboundOpaqueMessage<'a>,
        number: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        match (record.typ, record.version) {
            (ContentType::ApplicationData, ProtocolVersion::TLSv1_2) => {
                self.0.decrypt(record, number)
            }
            _ => Err(Error::DecryptError),
        }
    }
}

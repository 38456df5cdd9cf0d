//! Hides a run's keys and values from whoever lacks the job's token.

use dist_core::auth::{Credentials, Token};
use dist_core::{Error, ErrorKind, Result};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{hkdf, hmac};

pub(crate) struct Cipher {
    names: hmac::Key,
    values: LessSafeKey,
}

impl Cipher {
    /// The `run`'s random id is the salt, so nothing of one run means anything in another.
    pub(crate) fn new(credentials: &Credentials, run: i64) -> Self {
        let token = credentials.token.as_ref().map_or("", Token::expose);
        let secret =
            hkdf::Salt::new(hkdf::HKDF_SHA256, &run.to_be_bytes()).extract(token.as_bytes());
        let [names, values] = ["dist etcd 1 names ", "dist etcd 1 values "]
            .map(|purpose| [purpose.as_bytes(), credentials.job_id.as_bytes()]);
        let fits = "a key is no longer than one digest";
        let values = UnboundKey::from(secret.expand(&values, &CHACHA20_POLY1305).expect(fits));
        let names = secret.expand(&names, hmac::HMAC_SHA256).expect(fits).into();
        Self { names, values: LessSafeKey::new(values) }
    }

    /// What `key` is called in etcd.
    pub(crate) fn name(&self, key: &str) -> String {
        let digest = hmac::sign(&self.names, key.as_bytes());
        format!("{:032x}", u128::from_be_bytes(std::array::from_fn(|at| digest.as_ref()[at])))
    }

    /// Encrypts `value` so that it opens under this `path` alone.
    pub(crate) fn seal(&self, path: &str, value: &[u8]) -> Result<Vec<u8>> {
        let (bytes, mut sealed) = (random()?, value.to_vec());
        let nonce = Nonce::assume_unique_for_key(bytes);
        let outcome = self.values.seal_in_place_append_tag(nonce, Aad::from(path), &mut sealed);
        outcome.expect("a value is far below the cipher's limit");
        sealed.extend(bytes);
        Ok(sealed)
    }

    pub(crate) fn open(&self, path: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (text, nonce) = sealed.split_last_chunk::<NONCE_LEN>()?;
        let (nonce, mut value) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
        let length = self.values.open_in_place(nonce, Aad::from(path), &mut value).ok()?.len();
        value.truncate(length);
        Some(value)
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| Error::new(ErrorKind::Io, "cannot get random bytes"))
}

//! The challenge and response with which both ends of a connection prove the job's token.
//!
//! | from | bytes |
//! |---|---|
//! | dialer | magic (8), flags (1), digest of purpose (16) and of job (16), nonce (16) |
//! | acceptor | verdict (1), nonce (16) |
//! | both | if either wants encryption, the handshake of the session that carries all that follows |
//! | dialer | HMAC-SHA-256 of all the above (32) |
//! | acceptor | verdict (1), HMAC-SHA-256 of all the above (32) |
//!
//! The dialer proves first, so a stranger who connects learns nothing to test guesses against.
//! The proofs cover both ends' wishes and a secret of the session, so whoever strips the one or
//! relays the other is refused.

use std::fmt;
use std::io::{Read, Write};
use std::net::IpAddr;

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"\xd1dist\x00\x00\x01";
const DIGEST: usize = 16;
const NONCE: usize = 16;
const PROOF: usize = 32;

const HAS_TOKEN: u8 = 1;
const WANTS_ENCRYPTION: u8 = 2;
/// Release 0.1.0 sends no such flag. It hangs up on another magic, and would not say why.
const KNOWS_ENCRYPTION: u8 = 4;

/// The job id of a dialer that only looks on, and takes whichever job's token it proves.
#[doc(hidden)]
pub const ANY_JOB: &str = "\0any job";

/// A job's secret. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// A token with the given text.
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    /// A fresh token of 128 random bits.
    pub fn generate() -> Result<Self> {
        random_id().map(Self)
    }

    /// The secret itself, for handing to the job's own processes.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// 128 random bits in hexadecimal, for naming a job or a session.
pub fn random_id() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(nonce()?)))
}

fn nonce() -> Result<[u8; NONCE]> {
    let mut bytes = [0; NONCE];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot get random bytes: {cause}")))?;
    Ok(bytes)
}

/// What a process shows to prove that it belongs to a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The job's id, which is no secret. An acceptor whose id is empty serves any job.
    pub job_id: String,
    /// The job's secret. Both ends must have the same one, or both none.
    pub token: Option<Token>,
    /// With no token, listen beyond loopback all the same, open to whoever connects. Default: no.
    pub insecure: bool,
    /// Encrypt connections that leave the host. Default: yes. One end's wish is enough for a
    /// connection, but the ranks of a job must agree.
    pub encrypt: bool,
    /// For tests: take every peer for one on another host.
    #[doc(hidden)]
    pub distrusts_loopback: bool,
    /// Whether they are a joint world's, whose secret no setting gives. Only advice depends on it.
    #[doc(hidden)]
    pub is_joint: bool,
}

impl Default for Credentials {
    fn default() -> Self {
        Self::new("", None)
    }
}

impl Credentials {
    /// Credentials for the job `job_id`.
    pub fn new(job_id: impl Into<String>, token: Option<Token>) -> Self {
        Self {
            job_id: job_id.into(),
            token,
            insecure: false,
            encrypt: true,
            distrusts_loopback: false,
            is_joint: false,
        }
    }

    /// Refuses to listen on `address` if that would let other hosts in with no token.
    pub fn check_listener(&self, address: IpAddr) -> Result<()> {
        if self.token.is_some() || self.insecure || address.to_canonical().is_loopback() {
            return Ok(());
        }
        let message = format!(
            "cannot listen on {address} with no token, since whoever reaches it could join; give \
             the credentials a token, as DIST_TOKEN does for init, or set their `insecure`"
        );
        Err(Error::new(ErrorKind::Config, message))
    }

    /// A value that shows whether two processes have the same token, where they cannot connect to
    /// find out. It proves nothing, and is too short to confirm a guess at a long token.
    pub fn fingerprint(&self) -> Option<[u8; 4]> {
        // No transcript starts like this, so the result is no part of a proof.
        let mac = keyed(self.token.as_ref()?.expose()).chain_update(b"fingerprint");
        let full = mac.finalize().into_bytes();
        Some(std::array::from_fn(|i| full[i]))
    }
}

const ACCEPTED: u8 = 0;
const OTHER_PURPOSE: u8 = 1;
const OTHER_JOB: u8 = 2;
const DIALER_LACKS_TOKEN: u8 = 3;
const ACCEPTOR_LACKS_TOKEN: u8 = 4;
const OTHER_TOKEN: u8 = 5;
const OTHER_VERSION: u8 = 6;
/// The verdicts on a hello that let it go on. Release 0.1.0 says `ACCEPTED` there.
const GO_ON_PLAIN: u8 = 7;
const GO_ON_ENCRYPTED: u8 = 8;

fn refusal(verdict: u8, ours: &Credentials) -> Error {
    let reason = match verdict {
        OTHER_JOB | DIALER_LACKS_TOKEN | ACCEPTOR_LACKS_TOKEN if ours.is_joint => {
            "the other side is no part of a joint world; each of its ranks must call \
             connect_jobs, with a free port, which is no job's MASTER_PORT"
        }
        OTHER_TOKEN if ours.is_joint => {
            "the other side has another secret; give every rank the same secret, and each joint \
             world its own port"
        }
        OTHER_PURPOSE => "the address belongs to another service or group",
        OTHER_JOB => "the address is in use by another job; give each job its own port",
        DIALER_LACKS_TOKEN => {
            "the address belongs to a job with a token; to join it, set DIST_TOKEN to that token"
        }
        ACCEPTOR_LACKS_TOKEN => {
            "the listening side has no token; set DIST_TOKEN to the same value on every node, or \
             DIST_INSECURE=1 to run with none"
        }
        OTHER_TOKEN => {
            "the tokens differ: the address is in use by another job, or the nodes share no home \
             directory; set DIST_TOKEN to the same value on every node"
        }
        OTHER_VERSION => {
            let message = "the other side runs dist 0.1.0, which cannot encrypt; run one version \
                           of dist on every node";
            return Error::new(ErrorKind::Protocol, message);
        }
        _ => return not_ours(),
    };
    Error::new(ErrorKind::Unauthorized, reason)
}

fn not_ours() -> Error {
    Error::new(ErrorKind::Protocol, "the other side does not speak this version of dist")
}

#[derive(Clone, Copy, Debug)]
enum Awaiting {
    Magic,
    Hello,
    Challenge,
    DialerBinding,
    AcceptorBinding,
    DialerProof,
    AcceptorProof,
    Nothing,
}

/// What to do after feeding a [`Handshake`].
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Step {
    /// Bytes for the other side. Send them even after a refusal: they tell it why.
    pub send: Vec<u8>,
    /// How the handshake ended, once it has.
    pub outcome: Option<Result<()>>,
}

/// One end of the handshake, with no socket or clock of its own.
///
/// Read exactly [`wanted`](Self::wanted) bytes, [`feed`](Self::feed) them, send what comes back,
/// and repeat until there is an outcome. Whenever it [awaits a session](Self::awaits_session),
/// set one up and [`bind`](Self::bind) it first.
#[derive(Debug)]
pub struct Handshake {
    credentials: Credentials,
    purpose: [u8; DIGEST],
    nonce: [u8; NONCE],
    transcript: Vec<u8>,
    awaiting: Awaiting,
    wants_encryption: bool,
    is_misdirected: bool,
}

impl Handshake {
    /// The first byte that a dialer sends, for servers that also speak another protocol.
    pub const FIRST_BYTE: u8 = MAGIC[0];

    /// The connecting end, and its first bytes. Both ends must name the same `purpose`.
    pub fn dial(credentials: &Credentials, purpose: &str) -> Result<(Self, Vec<u8>)> {
        let mut this = Self::accept(credentials, purpose)?;
        let hello = this.greet();
        Ok((this, hello))
    }

    /// Has this end refuse to go on without encryption. Call it before any bytes have passed.
    pub fn want_encryption(&mut self) {
        self.wants_encryption = true;
    }

    /// Makes a fresh [listening end](Self::accept) the connecting one, and returns its first bytes.
    pub fn greet(&mut self) -> Vec<u8> {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = KNOWS_ENCRYPTION
            | flag(HAS_TOKEN, self.credentials.token.is_some())
            | flag(WANTS_ENCRYPTION, self.wants_encryption);
        let job = digest(&self.credentials.job_id);
        let hello = [&MAGIC[..], &[flags], &self.purpose, &job, &self.nonce].concat();
        self.proceed(&[], hello, Awaiting::Challenge).send
    }

    /// Whether the ends have agreed to encrypt, and the session is not yet [bound](Self::bind).
    pub fn awaits_session(&self) -> bool {
        matches!(self.awaiting, Awaiting::DialerBinding | Awaiting::AcceptorBinding)
    }

    /// Takes a secret that only the two ends of the encrypted session have.
    pub fn bind(&mut self, secret: &[u8; 32]) -> Step {
        self.transcript.extend_from_slice(secret);
        match self.awaiting {
            Awaiting::DialerBinding => self.prove(),
            Awaiting::AcceptorBinding => self.proceed(&[], Vec::new(), Awaiting::DialerProof),
            _ => self.end(Vec::new(), Err(not_ours())),
        }
    }

    /// The listening end.
    pub fn accept(credentials: &Credentials, purpose: &str) -> Result<Self> {
        Ok(Self {
            credentials: credentials.clone(),
            purpose: digest(purpose),
            nonce: nonce()?,
            transcript: Vec::new(),
            awaiting: Awaiting::Magic,
            wants_encryption: false,
            is_misdirected: false,
        })
    }

    /// Whether it was refused because the ends named different purposes.
    pub fn is_misdirected(&self) -> bool {
        self.is_misdirected
    }

    /// How many bytes the next [`feed`](Self::feed) takes: at most 64, and 0 if none is due.
    pub fn wanted(&self) -> usize {
        match self.awaiting {
            Awaiting::Magic => MAGIC.len(),
            Awaiting::Hello => 1 + 2 * DIGEST + NONCE,
            Awaiting::Challenge => 1 + NONCE,
            Awaiting::DialerProof => PROOF,
            Awaiting::AcceptorProof => 1 + PROOF,
            Awaiting::DialerBinding | Awaiting::AcceptorBinding | Awaiting::Nothing => 0,
        }
    }

    /// Takes the other side's next [`wanted`](Self::wanted) bytes.
    pub fn feed(&mut self, bytes: &[u8]) -> Step {
        if bytes.len() != self.wanted() {
            return self.end(Vec::new(), Err(not_ours()));
        }
        match self.awaiting {
            Awaiting::Magic if bytes == MAGIC => self.proceed(bytes, Vec::new(), Awaiting::Hello),
            Awaiting::Magic | Awaiting::Nothing => self.end(Vec::new(), Err(not_ours())),
            Awaiting::Hello => {
                let verdict = self.judge_hello(bytes);
                self.is_misdirected = verdict == OTHER_PURPOSE;
                let challenge = [&[verdict][..], &self.nonce].concat();
                match verdict {
                    GO_ON_PLAIN => self.proceed(bytes, challenge, Awaiting::DialerProof),
                    GO_ON_ENCRYPTED => self.proceed(bytes, challenge, Awaiting::AcceptorBinding),
                    _ => self.end(challenge, Err(refusal(verdict, &self.credentials))),
                }
            }
            Awaiting::Challenge => self.answer_challenge(bytes),
            Awaiting::DialerBinding | Awaiting::AcceptorBinding => {
                let message = "the other side wants encryption, which this stream does not have";
                self.end(Vec::new(), Err(Error::new(ErrorKind::Unsupported, message)))
            }
            Awaiting::AcceptorProof if bytes[0] != ACCEPTED => {
                self.end(Vec::new(), Err(refusal(bytes[0], &self.credentials)))
            }
            Awaiting::DialerProof => {
                if self.mac().verify_slice(bytes).is_err() {
                    return self.end(
                        vec![OTHER_TOKEN; 1 + PROOF],
                        Err(refusal(OTHER_TOKEN, &self.credentials)),
                    );
                }
                self.transcript.extend_from_slice(bytes);
                let proof = self.mac().finalize().into_bytes();
                self.end([&[ACCEPTED][..], &proof].concat(), Ok(()))
            }
            Awaiting::AcceptorProof => {
                let proved = self.mac().verify_slice(&bytes[1..]);
                self.end(Vec::new(), proved.map_err(|_| refusal(OTHER_TOKEN, &self.credentials)))
            }
        }
    }

    /// Runs the rest of the handshake on a blocking stream, whose own timeouts bound the wait.
    pub fn finish(mut self, stream: &mut (impl Read + Write)) -> Result<()> {
        let broken = |cause| Error::io("complete the handshake", cause);
        loop {
            let mut bytes = vec![0; self.wanted()];
            stream.read_exact(&mut bytes).map_err(broken)?;
            let step = self.feed(&bytes);
            let sent = stream.write_all(&step.send).map_err(broken);
            match step.outcome {
                Some(outcome) => return outcome.and(sent),
                None => sent?,
            }
        }
    }

    fn answer_challenge(&mut self, challenge: &[u8]) -> Step {
        self.transcript.extend_from_slice(challenge);
        self.is_misdirected = challenge[0] == OTHER_PURPOSE;
        let error = match challenge[0] {
            GO_ON_ENCRYPTED => return self.proceed(&[], Vec::new(), Awaiting::DialerBinding),
            GO_ON_PLAIN if !self.wants_encryption => return self.prove(),
            GO_ON_PLAIN => Error::new(
                ErrorKind::Unauthorized,
                "the request to encrypt was removed on its way to the other side",
            ),
            // Release 0.1.0 takes any flag for a token.
            ACCEPTOR_LACKS_TOKEN if self.credentials.token.is_none() => {
                refusal(OTHER_VERSION, &self.credentials)
            }
            ACCEPTED => refusal(OTHER_VERSION, &self.credentials),
            verdict => refusal(verdict, &self.credentials),
        };
        self.end(Vec::new(), Err(error))
    }

    fn prove(&mut self) -> Step {
        let proof = self.mac().finalize().into_bytes().to_vec();
        self.proceed(&[], proof, Awaiting::AcceptorProof)
    }

    fn judge_hello(&self, hello: &[u8]) -> u8 {
        let Credentials { job_id, token, .. } = &self.credentials;
        let (has, job) = (|flag| hello[0] & flag != 0, &hello[1 + DIGEST..][..DIGEST]);
        if !has(KNOWS_ENCRYPTION) {
            OTHER_VERSION
        } else if hello[1..][..DIGEST] != self.purpose {
            OTHER_PURPOSE
        } else if !job_id.is_empty() && ![job_id, ANY_JOB].iter().any(|id| *job == digest(id)) {
            OTHER_JOB
        } else {
            match (has(HAS_TOKEN), token.is_some()) {
                (false, true) => DIALER_LACKS_TOKEN,
                (true, false) => ACCEPTOR_LACKS_TOKEN,
                _ if self.wants_encryption || has(WANTS_ENCRYPTION) => GO_ON_ENCRYPTED,
                _ => GO_ON_PLAIN,
            }
        }
    }

    /// The two proofs cover transcripts of different lengths, so neither can be sent back. The
    /// verdict in a transcript says whether a session's secret follows it.
    fn mac(&self) -> Hmac<Sha256> {
        let key = self.credentials.token.as_ref().map_or("", Token::expose);
        keyed(key).chain_update(&self.transcript)
    }

    fn proceed(&mut self, received: &[u8], send: Vec<u8>, next: Awaiting) -> Step {
        self.transcript.extend_from_slice(received);
        self.transcript.extend_from_slice(&send);
        self.awaiting = next;
        Step { send, outcome: None }
    }

    fn end(&mut self, send: Vec<u8>, outcome: Result<()>) -> Step {
        self.awaiting = Awaiting::Nothing;
        Step { send, outcome: Some(outcome) }
    }
}

fn keyed(key: &str) -> Hmac<Sha256> {
    Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes any key")
}

/// The first half of the SHA-256.
#[doc(hidden)]
pub fn digest(bytes: impl AsRef<[u8]>) -> [u8; DIGEST] {
    let full = Sha256::digest(bytes);
    std::array::from_fn(|i| full[i])
}

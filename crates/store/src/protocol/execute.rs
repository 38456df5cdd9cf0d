//! What each request does to a key space, and its reply.

use std::collections::HashSet;

use super::output::{Output, Value};
use super::space::{ANY_WRITE, Denied, Space};
use super::wire::{Request, WAIT_CANCELLED, put_bytes, put_count, status};
use super::{ClientId, Refusal};
use crate::limits::MESSAGE_BYTES;

/// One request's surroundings.
pub(super) struct Call<'a> {
    pub(super) client: ClientId,
    pub(super) guest: bool,
    pub(super) space: &'a mut Space,
    pub(super) out: &'a mut Output,
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Full => "the store is full",
            Denied::NotANumber => "added to a value that is no number",
        }
    }
}

impl Call<'_> {
    pub(super) fn execute(mut self, request: Request<'_>) -> Result<(), Refusal> {
        match request {
            Request::Validate => {}
            Request::Ping { nonce } => self.out.tail.extend_from_slice(&nonce),
            Request::Set { key, value } => {
                let written = self.space.set(key, value, self.guest);
                self.report(written)?;
            }
            Request::Get { key } => self.reply_with_value(key, &[]),
            Request::Add { key, delta } => {
                let total = self.space.add(key, delta, self.guest);
                if let Some(total) = self.report(total)? {
                    self.out.tail.extend_from_slice(&total.to_le_bytes());
                }
            }
            Request::CompareSet { key, expected, desired } => {
                if self.space.get(key).map_or(&[][..], |value| value) == expected
                    && let Err(denied) = self.space.set(key, desired, self.guest)
                {
                    return self.report::<()>(Err(denied)).map(drop);
                }
                self.reply_with_value(key, expected);
            }
            Request::Delete { key } => put_count(&mut self.out.tail, self.space.delete(key).into()),
            Request::Append { key, value } => self.space.append(key, value, self.guest)?,
            Request::Check { mut keys } => {
                self.out.tail.push(keys.any(|key| !self.space.exists(key)).into());
            }
            Request::Wait { keys } => {
                let missing = keys.filter(|key| !self.space.exists(key)).map(<[u8]>::to_vec);
                self.space.wait(self.client, missing.collect(), ANY_WRITE)?;
            }
            Request::Barrier { key, size } => {
                let arrived = self.space.add(key, 1, self.guest)?;
                let missing = HashSet::from_iter((arrived < size).then(|| key.to_vec()));
                self.space.wait(self.client, missing, size)?;
            }
            Request::CancelWait => {
                self.space.cancel_wait(self.client);
                self.out.tail.push(WAIT_CANCELLED);
            }
            Request::CountKeys => put_count(&mut self.out.tail, self.space.keys().len()),
            Request::ListKeys => {
                check_size(self.space.keys().map(<[u8]>::len))?;
                put_count(&mut self.out.tail, self.space.keys().len());
                self.space.keys().for_each(|key| put_bytes(&mut self.out.tail, key));
            }
            Request::MultiGet { keys } => {
                let absent = Value::default();
                let mut values: Vec<_> =
                    keys.map(|key| self.space.get(key).unwrap_or(&absent)).collect();
                if !self.guest {
                    // A member is told how many fit, and asks again for the rest.
                    let mut bytes = 0;
                    values.retain(|value| {
                        bytes += size_of::<u64>() + value.len();
                        bytes <= MESSAGE_BYTES
                    });
                    put_count(&mut self.out.tail, values.len());
                }
                check_size(values.iter().map(|value| value.len()))?;
                values.into_iter().for_each(|value| self.out.put_value(value));
            }
            Request::MultiSet { mut pairs } => {
                while let Some((key, value)) = pairs.next().zip(pairs.next()) {
                    self.space.set(key, value, self.guest)?;
                }
            }
            Request::QueuePush { key, value } => self.space.push(key, value)?,
            Request::QueueLen { key } => put_count(&mut self.out.tail, self.space.queue_len(key)),
            Request::QueuePop { key } => {
                put_count(&mut self.out.tail, self.space.queue_len(key));
                if let Some(value) = self.space.pop(key) {
                    put_bytes(&mut self.out.tail, &value);
                }
            }
            Request::Lease { key, value } if !self.guest => {
                // The reply is what a `GET` would have said just before.
                if self.space.get(key).is_some() {
                    self.reply_with_value(key, &[]);
                } else {
                    let leased = self.space.lease(self.client, key, value);
                    self.out.tail.push(leased.map_or(status::FULL, |()| status::ABSENT));
                }
            }
            Request::Hold | Request::ClearGuests | Request::Lease { .. } => {
                return Err("a request for members only");
            }
        }
        Ok(())
    }

    /// Tells a member how its write went. PyTorch's protocol can only close the connection.
    fn report<T>(&mut self, result: Result<T, Denied>) -> Result<Option<T>, Refusal> {
        if self.guest {
            return Ok(Some(result?));
        }
        self.out.tail.push(match result {
            Ok(_) => status::OK,
            Err(Denied::Full) => status::FULL,
            Err(Denied::NotANumber) => status::NOT_A_NUMBER,
        });
        Ok(result.ok())
    }

    fn reply_with_value(&mut self, key: &[u8], absent_for_guests: &[u8]) {
        match self.space.get(key) {
            None if self.guest => put_bytes(&mut self.out.tail, absent_for_guests),
            None => self.out.tail.push(status::ABSENT),
            Some(value) => {
                self.out.tail.extend((!self.guest).then_some(status::OK));
                self.out.put_value(value);
            }
        }
    }
}

fn check_size(lengths: impl Iterator<Item = usize>) -> Result<(), Refusal> {
    let bytes: usize = lengths.map(|length| size_of::<u64>() + length).sum();
    if bytes > MESSAGE_BYTES { Err("reply too large") } else { Ok(()) }
}

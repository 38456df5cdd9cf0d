//! The encoding of serde values. What it accepts must mean the same when sent on.

use std::collections::BTreeMap;

use dist_core::{Bytes, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
enum Shape {
    Unit,
    Optional(Option<Option<Box<Shape>>>),
    Tuple(i128, u128, f32, char, ()),
    Struct { bytes: Bytes, children: Vec<Shape> },
    Numbers(Vec<u8>, Vec<i16>, Vec<u64>, Vec<f64>, [f32; 2]),
    Map(BTreeMap<String, Shape>),
}

fn reads_back<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let Ok(value) = codec::decode::<T>(bytes) else { return };
    let sent = codec::encode(&value).unwrap();
    assert_eq!(codec::encode(&codec::decode::<T>(&sent).unwrap()).unwrap(), sent);
}

pub(crate) fn decode(bytes: &[u8]) {
    reads_back::<Shape>(bytes);
    reads_back::<Vec<f32>>(bytes);
    reads_back::<(Vec<i64>, Option<String>)>(bytes);
    reads_back::<serde_json::Value>(bytes);
}

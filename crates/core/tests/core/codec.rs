//! A serde value arrives equal, or is an error.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;

use dist_core::codec::{decode, encode};
use dist_core::{Bytes, DType};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::{DeserializeOwned, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

macro_rules! data {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

/// Equal if their bits are.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Floats(f32, f64);

impl PartialEq for Floats {
    fn eq(&self, other: &Self) -> bool {
        (self.0.to_bits(), self.1.to_bits()) == (other.0.to_bits(), other.1.to_bits())
    }
}

data! {
    struct Unit;

    struct Newtype(Option<Box<Tree>>);

    enum Tree {
        Empty,
        Unit(Option<Option<()>>),
        UnitStruct(Option<Unit>),
        Scalars(bool, char, i8, i64, u64, String),
        Floats(Floats),
        Numbers(Option<Vec<u8>>, Vec<i32>),
        Json(Option<Value>),
        Newtype(Option<Newtype>),
        List(Vec<Option<Option<Tree>>>),
        Map(BTreeMap<Option<Option<u8>>, Tree>),
        Struct {
            #[serde(skip_serializing_if = "Option::is_none")]
            sparse: Option<Option<Box<Tree>>>,
        },
        Untagged(Box<Untagged>),
        Internal(Box<Internal>),
        Adjacent(Box<Adjacent>),
        Flattened(Box<Flattened>),
        Named(Box<Named>),
    }

    #[serde(untagged)]
    enum Untagged { Nothing, Pair(u8, Tree), Fields { tree: Option<Option<Tree>> } }

    #[serde(tag = "type")]
    enum Internal { Nothing, Fields { tree: Option<Option<Tree>> } }

    #[serde(tag = "type", content = "content")]
    enum Adjacent { Nothing, One(Option<Option<Tree>>), Fields { tree: Tree } }

    struct Flattened { first: Option<()>, #[serde(flatten)] rest: BTreeMap<String, Tree> }

    #[serde(tag = "type")]
    struct Named { tree: Tree }
}

fn twice<T: Debug + Clone>(
    inner: impl Strategy<Value = T>,
) -> impl Strategy<Value = Option<Option<T>>> {
    prop::option::of(prop::option::of(inner))
}

fn trees() -> impl Strategy<Value = Tree> {
    let json = [json!(null), json!([null, -1, 0.1, u64::MAX]), json!({"a": {"b": "c"}, "": []})];
    let floats = (
        prop::num::f32::ANY | prop::num::f32::SIGNALING_NAN,
        prop::num::f64::ANY | prop::num::f64::SIGNALING_NAN,
    );
    let leaves = prop_oneof![
        Just(Tree::Empty),
        twice(Just(())).prop_map(Tree::Unit),
        prop::option::of(Just(Unit)).prop_map(Tree::UnitStruct),
        (any::<(bool, char, i8, i64, u64, String)>(), 0..64).prop_map(
            |((a, b, c, d, e, f), shift)| { Tree::Scalars(a, b, c, d >> shift, e >> shift, f) }
        ),
        any::<(Option<Vec<u8>>, Vec<i32>)>().prop_map(|(narrow, wide)| Tree::Numbers(narrow, wide)),
        floats.prop_map(|(narrow, wide)| Tree::Floats(Floats(narrow, wide))),
        prop::option::of(prop::sample::select(json.to_vec())).prop_map(Tree::Json),
        Just(Tree::Untagged(Untagged::Nothing.into())),
        Just(Tree::Internal(Internal::Nothing.into())),
        Just(Tree::Adjacent(Adjacent::Nothing.into())),
    ];
    leaves.prop_recursive(4, 64, 4, |tree| {
        let (one, maybe) = (|| tree.clone(), || twice(tree.clone()));
        let names = any::<u8>().prop_map(|it| it.to_string());
        prop_oneof![
            maybe().prop_map(|it| Tree::Newtype(it.map(|it| Newtype(it.map(Box::new))))),
            vec(maybe(), 0..4).prop_map(Tree::List),
            btree_map(twice(any::<u8>()), one(), 0..4).prop_map(Tree::Map),
            twice(one().prop_map(Box::new)).prop_map(|sparse| Tree::Struct { sparse }),
            one().prop_map(|tree| Tree::Untagged(Untagged::Pair(1, tree).into())),
            maybe().prop_map(|tree| Tree::Untagged(Untagged::Fields { tree }.into())),
            maybe().prop_map(|tree| Tree::Internal(Internal::Fields { tree }.into())),
            maybe().prop_map(|tree| Tree::Adjacent(Adjacent::One(tree).into())),
            one().prop_map(|tree| Tree::Adjacent(Adjacent::Fields { tree }.into())),
            (any::<Option<()>>(), btree_map(names, one(), 0..20))
                .prop_map(|(first, rest)| Tree::Flattened(Flattened { first, rest }.into())),
            one().prop_map(|tree| Tree::Named(Named { tree }.into())),
        ]
    })
}

fn read_as<T: DeserializeOwned>(value: impl Serialize) -> Result<T, String> {
    encode(&value).and_then(|bytes| decode(&bytes)).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused<T: DeserializeOwned + Debug>(value: impl Serialize, why: &str) {
    let error = read_as::<T>(value).unwrap_err();
    assert!(error.contains(why), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_value_arrives_equal(tree in trees(), wide: (i128, u128), shift in 0..128) {
        let value = (tree, wide.0 >> shift, wide.1 >> shift);
        prop_assert_eq!(read_as(&value), Ok(value));
    }

    #[test]
    fn a_short_or_long_encoding_is_an_error_and_no_damage_panics(
        tree in trees(),
        place: prop::sample::Index,
        byte: u8,
    ) {
        let mut bytes = encode(&tree).unwrap();
        let place = place.index(bytes.len());
        prop_assert!(decode::<Tree>(&bytes[..place]).is_err());
        prop_assert!(decode::<Tree>(&[&bytes[..], &[byte]].concat()).is_err());
        bytes[place] = byte;
        let _ = decode::<Tree>(&bytes);
    }
}

#[test]
fn long_strings_lists_and_maps_arrive_equal() {
    for len in [15, 16, 31, 32, 255, 256, 65_535, 65_536] {
        let rest = (0..len).map(|index| (index.to_string(), Tree::Empty)).collect();
        let value = ("x".repeat(len), vec![(); len], Flattened { first: None, rest });
        assert!(read_as(&value) == Ok(value), "{len}");
    }
}

#[test]
fn a_number_takes_another_type_only_if_that_holds_it() {
    assert_eq!(
        read_as((0.5, 1 << 24, i64::MIN, f64::INFINITY)),
        Ok([0.5, 16_777_216.0, -(2_f32.powi(63)), f32::INFINITY])
    );
    assert_eq!(read_as((0.1_f32, 7_u128, 7_u8)), Ok((f64::from(0.1_f32), 7_u8, 7_i128)));
    assert_eq!(read_as::<f32>(-0.0).map(f32::to_bits), Ok(1 << 31));
    assert!(read_as::<f32>(f64::NAN).unwrap().is_nan());
    for inexact in [1e300, 1e-300, 0.1, f64::from_bits(f64::NAN.to_bits() | 1)] {
        assert_refused::<f32>(inexact, "no exact f32");
    }
    assert_refused::<f32>((1 << 24) + 1, "no exact f32");
    assert_refused::<f64>(u64::MAX, "no exact f64");
    assert_refused::<f64>(i64::MIN + 1, "no exact f64");
    assert_refused::<f64>(u128::MAX, "expected f64");
    assert_refused::<i128>(u128::MAX, "expected i128");
    assert_refused::<u8>(256, "expected u8");
    assert_refused::<u64>(-1, "expected u64");
    assert_refused::<u64>(1.5, "expected u64");
}

#[test]
fn a_vector_of_numbers_is_read_as_its_elements_would_be() {
    macro_rules! arrive_equal {
        ($($number:ty),*) => {$(
            for len in [0, 1, 3, 300] {
                let all = Vec::from_iter((0..len).map(|at| (at * 7919 - 1000) as $number));
                // A deque has a visitor of its own, and an enum with no tag buffers what it reads.
                assert_eq!(read_as((&all, 1)), Ok((all.clone(), 1)));
                assert_eq!(read_as(&all), Ok(VecDeque::from(all.clone())));
                assert_eq!(read_as(&all), Ok(Buffered::Only(all.clone())));
                assert_eq!(read_as(&all), Ok(Vec::from_iter(all.iter().copied().map(Some))));
                assert!(encode(&all).unwrap().len() <= 4 + size_of_val(&*all));
            }
        )*};
    }
    data! { #[serde(untagged)] enum Buffered<T> { Only(Vec<T>) } }
    arrive_equal!(u8, u16, u32, u64, usize, i8, i16, i32, i64, f32, f64);

    assert_eq!(read_as(vec![0xc0_u8, 1]), Ok(vec![Some(192_i64), Some(1)]));
    assert_eq!(read_as(vec![-1_i8, 2]), Ok((-1.0_f32, 2_u64)));
    assert_eq!(read_as(vec![1_u8, 2]), Ok(Bytes::from(vec![1, 2])));
    assert_refused::<Vec<u32>>(vec![1, -1], "expected u32");
    assert_refused::<Vec<f32>>(vec![0.5, 0.1], "no exact f32");
    assert_refused::<[u8; 2]>(vec![1_u8, 2, 3], "1 of 3 elements");
    // An extension of three bytes, which claim to be u16.
    let odd = decode::<Vec<u16>>(&[0xc7, 3, 64 + DType::U16 as u8, 1, 2, 3]);
    assert!(odd.unwrap_err().to_string().contains("left over"));
}

#[test]
fn a_programs_own_visitor_of_a_vector_is_not_bypassed() {
    struct Doubling;

    impl<'de> Visitor<'de> for Doubling {
        type Value = Vec<u8>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("bytes")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<Vec<u8>, A::Error> {
            let next = || all.next_element().map(|it| it.map(|it: u8| 2 * it)).transpose();
            std::iter::from_fn(next).collect()
        }
    }

    fn double<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        from.deserialize_seq(Doubling)
    }

    data! { struct Doubled(#[serde(deserialize_with = "double")] Vec<u8>); }
    assert_eq!(read_as(vec![1_u8, 2]), Ok(Doubled(vec![2, 4])));
}

#[test]
fn nothing_that_was_sent_is_skipped() {
    assert_refused::<Named>(json!({"tree": "Empty", "type": "Other"}), "`type` would be lost");
    assert_refused::<Tree>(json!({"Struct": {"spares": 1}}), "`spares` would be lost");
    assert_refused::<Tree>(json!({"Empty": 1}), "expected unit");
    assert_refused::<Tree>(0, "expected enum Tree");
    assert_refused::<[u8; 2]>([1, 2, 3], "1 of 3 elements");
    assert_refused::<Option<u8>>(Some(None::<u8>), "expected u8");
}

#[test]
fn nesting_is_limited_before_the_stack_is() {
    data! { struct Endless(Option<Box<Endless>>); }
    let nested = |depth| (0..depth).fold(Value::Null, |it, _| Value::Array(vec![it]));
    assert!(read_as(nested(256)) == Ok(nested(256)));
    assert!(encode(&nested(257)).unwrap_err().to_string().contains("256 levels"));
    // Arrays of one element, without end.
    assert!(decode::<Value>(&[0x91; 1 << 20]).unwrap_err().to_string().contains("256 levels"));
    assert_refused::<Endless>(1, "256 levels");
}

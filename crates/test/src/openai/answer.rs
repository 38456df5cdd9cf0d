//! Answers without what may differ from one request to the next.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

fn object(text: &str) -> Result<Map<String, Value>, String> {
    let object: Map<String, Value> = serde_json::from_str(text)
        .map_err(|cause| format!("the answer is no JSON object ({cause}): {text}"))?;
    match object.get("error") {
        Some(error) if !error.is_null() => Err(format!("the server reports an error: {error}")),
        _ => Ok(object),
    }
}

pub(super) fn model_list(text: &str) -> Result<Value, String> {
    let list = Value::Object(object(text)?);
    let models = list["data"].as_array().filter(|models| !models.is_empty());
    let models = models.ok_or_else(|| format!("no model is listed: {text}"))?;
    let lasting = |model: &Value| json!({"id": model["id"], "root": model["root"], "parent": model["parent"]});
    Ok(json!({"data": models.iter().map(lasting).collect::<Value>()}))
}

pub(super) fn whole(text: &str) -> Result<Value, String> {
    let mut answer = object(text)?;
    answer.retain(|key, _| !["id", "created", "system_fingerprint", "timings"].contains(&&**key));
    if let Some(Value::Array(choices)) = answer.get_mut("choices") {
        if choices.is_empty() {
            return Err(format!("the answer has no choices: {text}"));
        }
        choices.sort_by_key(|choice| choice["index"].as_u64());
    }
    Ok(Value::Object(answer))
}

/// Each choice's text and finish reason, from server-sent events of completions or of chat.
pub(super) fn stream(text: &str) -> Result<Value, String> {
    let mut choices: BTreeMap<Option<u64>, (String, Value)> = BTreeMap::new();
    for data in text.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim) {
        if data == "[DONE]" {
            if choices.is_empty() {
                return Err(format!("the stream has no choices: {text}"));
            }
            let joined = |(index, (text, finish_reason)): (_, (String, Value))| json!({"index": index, "text": text, "finish_reason": finish_reason});
            return Ok(json!({"choices": choices.into_iter().map(joined).collect::<Value>()}));
        }
        let chunk = Value::Object(object(data)?);
        for choice in chunk["choices"].as_array().into_iter().flatten() {
            let (text, finish_reason) = choices.entry(choice["index"].as_u64()).or_default();
            text.extend(choice["text"].as_str().or(choice["delta"]["content"].as_str()));
            if !choice["finish_reason"].is_null() {
                finish_reason.clone_from(&choice["finish_reason"]);
            }
        }
    }
    Err(format!("the stream ends without `data: [DONE]`: {text}"))
}

/// The first place under `place` where two values differ, and what each has there.
pub(super) fn first_difference(
    place: &str,
    ours: Option<&Value>,
    theirs: Option<&Value>,
) -> Option<(String, String, String)> {
    match (ours, theirs) {
        (Some(Value::Object(ours)), Some(Value::Object(theirs))) => {
            let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
            keys.into_iter().find_map(|key| {
                first_difference(&format!("{place}.{key}"), ours.get(key), theirs.get(key))
            })
        }
        (Some(Value::Array(ours)), Some(Value::Array(theirs))) => (0..ours.len().max(theirs.len()))
            .find_map(|at| {
                first_difference(&format!("{place}[{at}]"), ours.get(at), theirs.get(at))
            }),
        _ => {
            let show = |value: Option<&Value>| value.map_or("nothing".to_owned(), Value::to_string);
            (ours != theirs).then(|| (place.to_owned(), show(ours), show(theirs)))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_stream_is_its_pieces_joined_and_a_cut_one_is_refused(
            pieces in prop::collection::vec((0_u64..3, any::<String>()), 1..8),
            line_end in "\n|\r\n",
            cut in any::<prop::sample::Index>(),
        ) {
            let mut events = format!(": a comment{line_end}");
            let mut texts: BTreeMap<u64, String> = BTreeMap::new();
            for (index, text) in &pieces {
                let chunk = json!({"choices": [{"index": index, "text": text}]});
                events += &format!("data: {chunk}{line_end}{line_end}");
                texts.entry(*index).or_default().push_str(text);
            }
            events += "data:[DONE]";
            let answer = stream(&events).unwrap();
            let joined = answer["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]);
            prop_assert!(joined.eq(texts.values()));

            let start: String = events.chars().take(cut.index(events.chars().count())).collect();
            prop_assert!(stream(&start).is_err());
        }
    }
}

//! Finds the tensors in a `pytorch_model.bin`. The pickle is parsed as data and never run.

use std::collections::HashMap;
use std::io::Cursor;

use candle_core::pickle::{Object, Stack};

use super::checkpoint::Entry;
use crate::precision::Dtype;

/// The pickled magic number that opens the format from before PyTorch 1.6.
const OLD_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19\x2e";

/// A tensor whose `entry.offset` still counts from the start of its storage.
struct Pickled {
    name: String,
    storage: String,
    element_size: usize,
    entry: Entry,
}

/// Where each storage starts, by its key.
type Starts = HashMap<String, usize>;

pub fn entries(bytes: &[u8]) -> Result<Vec<(String, Entry)>, String> {
    let (tensors, starts) = match bytes.strip_prefix(OLD_MAGIC) {
        Some(rest) => old_format(rest, bytes.len())?,
        None => archive(bytes)?,
    };
    let place = |Pickled { name, storage, mut entry, .. }| {
        let start = starts.get(&storage).ok_or(format!("the data of {name} is missing"))?;
        entry.offset = entry.offset.saturating_add(*start);
        Ok((name, entry))
    };
    tensors.into_iter().map(place).collect()
}

fn archive(bytes: &[u8]) -> Result<(Vec<Pickled>, Starts), String> {
    let mut zip = zip::ZipArchive::new(Cursor::new(bytes)).map_err(|e| e.to_string())?;
    let (mut tensors, mut starts) = (Vec::new(), Starts::new());
    for index in 0..zip.len() {
        let file = zip.by_index(index).map_err(|e| e.to_string())?;
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        if name.ends_with("/data.pkl") {
            tensors = state_dict(unpickle(&mut std::io::BufReader::new(file))?)?;
        } else if let Some((_, key)) = name.rsplit_once("/data/") {
            let stored = file.compression() == zip::CompressionMethod::Stored;
            let start = file.data_start().filter(|_| stored).ok_or("its tensors are compressed")?;
            starts.insert(key.to_owned(), start as usize);
        }
    }
    Ok((tensors, starts))
}

/// Four pickles (version, platform, tensors, storage keys), then each storage after its length.
fn old_format(mut rest: &[u8], file_length: usize) -> Result<(Vec<Pickled>, Starts), String> {
    unpickle(&mut rest)?;
    unpickle(&mut rest)?;
    let tensors = state_dict(unpickle(&mut rest)?)?;
    let Object::List(keys) = unpickle(&mut rest)? else { return Err("it lists no data".into()) };
    let mut starts = Starts::new();
    for key in keys {
        let mut skip_storage = || {
            let key = key.clone().unicode().ok()?;
            let size = tensors.iter().find(|tensor| tensor.storage == key)?.element_size;
            let (count, data) = rest.split_first_chunk()?;
            starts.insert(key, file_length - data.len());
            rest = data.get((u64::from_le_bytes(*count) as usize).checked_mul(size)?..)?;
            Some(())
        };
        skip_storage().ok_or("its data ends early")?;
    }
    Ok((tensors, starts))
}

fn unpickle(reader: &mut impl std::io::BufRead) -> Result<Object, String> {
    let mut stack = Stack::empty();
    stack.read_loop(reader).and_then(|()| stack.finalize()).map_err(|e| e.to_string())
}

fn state_dict(object: Object) -> Result<Vec<Pickled>, String> {
    let items = object.dict().map_err(|_| "it does not hold a state dict")?;
    Ok(items.iter().filter_map(|(name, value)| tensor(name, value)).collect())
}

fn tensor(name: &Object, value: &Object) -> Option<Pickled> {
    let Object::Reduce { args, .. } = value else { return None };
    let Object::Tuple(args) = &**args else { return None };
    let [Object::PersistentLoad(storage), offset, shape, strides, ..] = &args[..] else {
        // A parameter wraps its tensor.
        return tensor(name, args.first()?);
    };
    let Object::Tuple(storage) = &**storage else { return None };
    let [_, Object::Class { class_name, .. }, Object::Unicode(key), ..] = &storage[..] else {
        return None;
    };
    let (dtype, element_size) = match class_name.as_str() {
        "FloatStorage" => (Ok(Dtype::F32), 4),
        "HalfStorage" => (Ok(Dtype::F16), 2),
        "BFloat16Storage" => (Ok(Dtype::Bf16), 2),
        "DoubleStorage" | "LongStorage" => (Err(class_name.clone()), 8),
        "IntStorage" => (Err(class_name.clone()), 4),
        _ => (Err(class_name.clone()), 1),
    };
    let number = |object: &Object| usize::try_from(object.clone().int_or_long().ok()?).ok();
    let numbers = |list: &Object| list.clone().tuple().ok()?.iter().map(number).collect();
    let offset = number(offset)?.checked_mul(element_size)?;
    let (shape, strides): (Option<_>, Option<_>) = (numbers(shape), numbers(strides));
    let entry = Entry { dtype, offset, shape: shape?, strides: strides? };
    Some(Pickled { name: name.clone().unicode().ok()?, storage: key.clone(), element_size, entry })
}

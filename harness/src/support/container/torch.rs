//! `torch.save` files: a pickle that describes tensors, in a zip archive with their storage.

use std::collections::HashMap;

use super::archive::Archive;
use super::pickle::{self, Id, Value, malformed};
use super::{Bytes, Element, Node, Tensor, npy, past_limit};
use crate::support::Result;

const MAX_PICKLE_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 32;
/// Values can be shared, so a small pickle can describe a vast tree.
const MAX_NODES: usize = 1 << 23;
/// How many nodes a tensor counts as, towards `MAX_NODES`.
const TENSOR_NODES: usize = 8;
const LEGACY_SIGNATURE: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub fn read(archive: &Archive, pickle_name: &str) -> Result<Node> {
    let folder = pickle_name.trim_end_matches("data.pkl");
    let order = archive.member(&format!("{folder}byteorder")).and_then(|order| order.peek(3));
    let storage = Storage { archive, folder, big_endian: order.is_ok_and(|order| order == b"big") };
    unpickle(&archive.member(pickle_name)?, Some(storage))
}

/// A pickle on its own can hold NumPy arrays and lists.
pub fn read_bare_pickle(bytes: &Bytes) -> Result<Node> {
    match bytes.peek(32)?.windows(LEGACY_SIGNATURE.len()).any(|at| at == LEGACY_SIGNATURE) {
        true => read_legacy(bytes),
        false => unpickle(bytes, None),
    }
}

/// The format before PyTorch 1.6: three header pickles, the data's pickle, a pickle of storage
/// keys, and then each storage with a length prefix.
fn read_legacy(bytes: &Bytes) -> Result<Node> {
    let head = bytes.peek(MAX_PICKLE_BYTES / 16)?;
    let data = (0..3).try_fold(pickle::parse(&head)?, |last, _| pickle::parse(last.rest))?;
    let keys = pickle::parse(data.rest)?;
    let (mut builder, listing) =
        (Builder::new(&data.values, None), Builder::new(&keys.values, None));
    let described = data.values.iter().filter_map(|value| match value {
        Value::Persistent(storage) => builder.list(*storage).get(1..3),
        _ => None,
    });
    let sizes: HashMap<&str, u64> =
        described.map(|it| (builder.text(it[1]), element(builder.name(it[0])).bytes())).collect();
    let mut at = (head.len() - keys.rest.len()) as u64;
    for key in listing.list(keys.root).iter().map(|&key| listing.text(key)) {
        let count = u64::from_le_bytes(bytes.read(at, 8)?.try_into().unwrap_or_default());
        let len =
            count.saturating_mul(*sizes.get(key).ok_or_else(|| malformed("a storage is unused"))?);
        builder.members.insert(key, bytes.slice(at + 8, len)?);
        at += 8 + len;
    }
    builder.node(data.root, 0)
}

fn unpickle(bytes: &Bytes, storage: Option<Storage>) -> Result<Node> {
    if bytes.len() > MAX_PICKLE_BYTES {
        return Err(past_limit("the size of the pickle", bytes.len(), MAX_PICKLE_BYTES));
    }
    let bytes = bytes.read(0, bytes.len())?;
    let pickle = pickle::parse(&bytes)?;
    Builder::new(&pickle.values, storage).node(pickle.root, 0)
}

struct Storage<'a> {
    archive: &'a Archive,
    folder: &'a str,
    big_endian: bool,
}

struct Builder<'a> {
    values: &'a [Value<'a>],
    storage: Option<Storage<'a>>,
    /// Several views may share one storage, which is then verified only once.
    members: HashMap<&'a str, Bytes>,
    buffers: HashMap<Id, Bytes>,
    nodes: usize,
}

impl<'a> Builder<'a> {
    fn new(values: &'a [Value<'a>], storage: Option<Storage<'a>>) -> Self {
        Self { values, storage, members: HashMap::new(), buffers: HashMap::new(), nodes: 0 }
    }

    fn node(&mut self, id: Id, depth: usize) -> Result<Node> {
        self.nodes += 1;
        if self.nodes > MAX_NODES {
            return Err(past_limit("the number of values in the pickle", self.nodes, MAX_NODES));
        }
        if depth > MAX_DEPTH {
            return Err(past_limit("the nesting of the pickle", depth, MAX_DEPTH));
        }
        match &self.values[id] {
            Value::Int(value) => Ok(Node::Int(*value)),
            Value::Float(value) => Ok(Node::Float(*value)),
            Value::List(items) => {
                let items = items.iter().map(|&item| self.node(item, depth + 1));
                items.collect::<Result<_>>().map(Node::List)
            }
            Value::Dict(items) => self.dict(items, depth),
            Value::Object { class, arguments, items, state } => {
                self.nodes += TENSOR_NODES;
                match (self.name(*class), self.list(*arguments), *state) {
                    ("_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments, _) => {
                        self.tensor(arguments).map(Node::from)
                    }
                    ("_rebuild_parameter", &[tensor, ..], _) => self.node(tensor, depth + 1),
                    // A tensor saved from an XLA device is stored as a copy on the CPU.
                    (name, &[copy, ..], _) if name.starts_with("_rebuild_device_tensor_from") => {
                        self.node(copy, depth + 1)
                    }
                    ("_reconstruct", _, Some(state)) => match *self.list(state) {
                        [_, shape, dtype, order, data] => self.array(data, dtype, shape, order),
                        _ => Err(malformed("an array has no data")),
                    },
                    ("_frombuffer", &[data, dtype, shape, order], _) => {
                        self.array(data, dtype, shape, order)
                    }
                    (name, ..) if name.ends_with("Cache") => Ok(Node::Other),
                    (_, _, Some(state)) if items.is_empty() => self.node(state, depth + 1),
                    _ => self.dict(items, depth),
                }
            }
            _ => Ok(Node::Other),
        }
    }

    fn dict(&mut self, items: &[Id], depth: usize) -> Result<Node> {
        let entries = items.as_chunks().0.iter().map(|&[key, value]| {
            self.nodes += 4;
            Ok((self.text(key).chars().take(200).collect(), self.node(value, depth + 1)?))
        });
        entries.collect::<Result<_>>().map(Node::Dict)
    }

    fn tensor(&mut self, arguments: &[Id]) -> Result<Tensor> {
        let undescribed = || malformed("a tensor is not described as PyTorch describes one");
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else {
            return Err(undescribed());
        };
        let Value::Persistent(storage) = self.values[storage] else { return Err(undescribed()) };
        let &[_, class, key, ..] = self.list(storage) else { return Err(undescribed()) };
        let element = match (self.name(class), rest) {
            ("UntypedStorage", &[_, _, dtype, ..]) => element(self.name(dtype)),
            (class, _) => element(class),
        };
        let (Some(offset), Some(shape), Some(strides)) =
            (self.size(offset), self.sizes(shape), self.sizes(strides))
        else {
            return Err(undescribed());
        };
        let (key, big_endian) =
            (self.text(key), self.storage.as_ref().is_some_and(|it| it.big_endian));
        if !self.members.contains_key(key) {
            let Storage { archive, folder, .. } = self
                .storage
                .as_ref()
                .ok_or_else(|| malformed("its tensors are stored elsewhere"))?;
            self.members.insert(key, archive.member(&format!("{folder}data/{key}"))?);
        }
        let strides = strides.into_iter().map(|stride| stride as u64).collect();
        Tensor::strided(self.members[key].clone(), element, shape, strides, offset as u64)
            .map(|tensor| tensor.big_endian(big_endian))
    }

    /// A pickled NumPy array.
    fn array(&mut self, data: Id, dtype: Id, shape: Id, order: Id) -> Result<Node> {
        let (Value::Object { arguments, state: Some(state), .. }, Some(shape)) =
            (&self.values[dtype], self.sizes(shape))
        else {
            return Err(malformed("an array is not described as NumPy describes one"));
        };
        let part = |list, at: usize| self.list(list).get(at).map_or("", |&id| self.text(id));
        let descr = format!("{:.1}{:.16}", part(*state, 1), part(*arguments, 0));
        let is_fortran = matches!(self.values[order], Value::Int(1) | Value::Text("F"));
        // Protocol 2 has no bytes, and spells them as a call that encodes text as Latin-1.
        let data = match self.values[data] {
            Value::Object { arguments, .. } => self.list(arguments).first().map_or(data, |&id| id),
            _ => data,
        };
        let bytes = self.buffers.entry(data).or_insert_with(|| {
            Bytes::from_vec(match self.values[data] {
                Value::Bytes(bytes) => bytes.to_vec(),
                Value::Text(text) => text.chars().map(|c| c as u8).collect(),
                _ => Vec::new(),
            })
        });
        npy::array(bytes.clone(), &descr, is_fortran, shape).map(Node::from)
    }

    fn name(&self, id: Id) -> &'a str {
        if let Value::Global(name) = self.values[id] { name } else { "" }
    }

    fn text(&self, id: Id) -> &'a str {
        if let Value::Text(text) = self.values[id] { text } else { "" }
    }

    fn list(&self, id: Id) -> &'a [Id] {
        if let Value::List(items) = &self.values[id] { items } else { &[] }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Value::Int(size) = self.values[id] { size.try_into().ok() } else { None }
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        self.list(id).iter().map(|&size| self.size(size)).collect()
    }
}

/// From the name of a storage class or of a dtype.
fn element(name: &str) -> Element {
    match name {
        "DoubleStorage" => Element::F64,
        "FloatStorage" => Element::F32,
        "HalfStorage" => Element::F16,
        "BFloat16Storage" => Element::Bf16,
        "LongStorage" => Element::Signed(8),
        "IntStorage" => Element::Signed(4),
        "ShortStorage" => Element::Signed(2),
        "CharStorage" => Element::Signed(1),
        "ByteStorage" | "BoolStorage" => Element::Unsigned(1),
        "uint16" => Element::Unsigned(2),
        "uint32" => Element::Unsigned(4),
        "uint64" => Element::Unsigned(8),
        _ if name.starts_with("float8_") => Element::F8,
        _ => Element::Other,
    }
}

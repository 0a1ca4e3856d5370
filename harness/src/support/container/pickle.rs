//! Reads a pickle into a graph of values. A call is recorded and never made, and a pickle that
//! names anything but a known constructor of data is refused.

use std::collections::HashMap;

use super::{damaged, past_limit};
use crate::support::{Error, Result};

const MAX_VALUES: usize = 1 << 23;

/// An index into [`Pickle::values`].
pub type Id = usize;

pub enum Value<'a> {
    /// `None`, or an integer wider than 64 bits.
    Opaque,
    Int(i64),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// A list, tuple or set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or function, without its module.
    Global(&'a str),
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// What calling `class` would make. `items` are the keys and values then set on it.
    Object {
        class: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
}

pub struct Pickle<'a> {
    pub values: Vec<Value<'a>>,
    pub root: Id,
    /// What follows the pickle.
    pub rest: &'a [u8],
}

pub fn parse(input: &[u8]) -> Result<Pickle<'_>> {
    let mut machine = Machine { input, ..Machine::default() };
    loop {
        match machine.take(1)?[0] {
            b'.' => {
                return Ok(Pickle {
                    root: machine.pop()?,
                    rest: machine.input,
                    values: machine.values,
                });
            }
            opcode => machine.run(opcode)?,
        }
        let size = machine.values.len().max(machine.stack.len() + machine.marks.len());
        if size > MAX_VALUES {
            return Err(past_limit("the number of values in the pickle", size, MAX_VALUES));
        }
    }
}

fn float<'a>(big_endian: &[u8]) -> Value<'a> {
    big_endian.try_into().map_or(Value::Opaque, |bytes| Value::Float(f64::from_be_bytes(bytes)))
}

fn builds_data(module: &str, name: &str) -> bool {
    // A dotted name follows attributes, so it could reach any module.
    let is_plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    let is_dtype =
        ["float", "bfloat", "int", "uint", "complex", "bool"].map(|t| name.starts_with(t));
    is_plain
        && match module {
            "collections" => name == "OrderedDict",
            "builtins" | "__builtin__" => {
                matches!(name, "set" | "frozenset" | "bytes" | "bytearray")
            }
            "_codecs" => name == "encode",
            "argparse" => name == "Namespace",
            "numpy" => matches!(name, "ndarray" | "dtype"),
            "numpy.core.multiarray" | "numpy._core.multiarray" => {
                matches!(name, "_reconstruct" | "scalar")
            }
            "numpy.core.numeric" | "numpy._core.numeric" => name == "_frombuffer",
            "torch" => {
                matches!(name, "Size" | "device" | "Tensor")
                    || name.ends_with("Storage")
                    || is_dtype.contains(&true)
            }
            "torch.storage" => name == "UntypedStorage",
            "torch._utils" => name.starts_with("_rebuild_"),
            "torch.torch_version" => name == "TorchVersion",
            "tokenizers" => name == "Encoding",
            "transformers.tokenization_utils_base" => name == "BatchEncoding",
            "transformers.cache_utils" => name.ends_with("Cache") || name.ends_with("Layer"),
            "transformers.generation.utils" | "transformers.modeling_outputs" => {
                name.contains("Output")
            }
            _ => false,
        }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'a> Machine<'a> {
    /// Opcodes are named as in Python's `pickletools`.
    fn run(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => drop(self.take(1)?),               // PROTO
            0x95 => drop(self.take(8)?),               // FRAME
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' => drop(self.pop()?),                 // POP
            b'1' => drop(self.pop_to_mark()?),         // POP_MARK
            b'q' => self.remember(1)?,                 // BINPUT
            b'r' => self.remember(4)?,                 // LONG_BINPUT
            0x94 => drop(self.memo.insert(self.memo.len() as u64, self.top()?)), // MEMOIZE
            b'h' => self.recall(1)?,                   // BINGET
            b'j' => self.recall(4)?,                   // LONG_BINGET
            b'a' => self.pop_last(1).and_then(|items| self.add(items))?, // APPEND
            b's' => self.pop_last(2).and_then(|items| self.add(items))?, // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.add(items))?,
            // BUILD
            b'b' => match (self.pop()?, self.top()?) {
                (built, id) if let Value::Object { state, .. } = &mut self.values[id] => {
                    *state = Some(built);
                }
                _ => return Err(malformed("it sets the state of something that has none")),
            },
            _ => {
                let value = self.value(opcode)?;
                self.stack.push(self.values.len());
                self.values.push(value);
            }
        }
        Ok(())
    }

    fn value(&mut self, opcode: u8) -> Result<Value<'a>> {
        Ok(match opcode {
            b'N' => Value::Opaque,                                                  // NONE
            b'G' => float(self.take(8)?),                                           // BINFLOAT
            0x88 | 0x89 => Value::Int((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Value::Int(self.unsigned(1)? as i64),       // BININT1
            b'M' => Value::Int(self.unsigned(2)? as i64),       // BININT2
            b'J' => signed(self.take(4)?),                      // BININT
            0x8a => signed(self.counted(1)?),                   // LONG1
            0x8c | b'U' => text(self.counted(1)?),              // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.counted(4)?),              // BINUNICODE, BINSTRING
            b'C' => Value::Bytes(self.counted(1)?),             // SHORT_BINBYTES
            b'B' => Value::Bytes(self.counted(4)?),             // BINBYTES
            0x8e | 0x96 => Value::Bytes(self.counted(8)?),      // BINBYTES8, BYTEARRAY8
            b']' | b')' | 0x8f => Value::List(Vec::new()),      // EMPTY_LIST, _TUPLE, _SET
            b't' | b'l' | 0x91 => Value::List(self.pop_to_mark()?), // TUPLE, LIST, FROZENSET
            0x85..=0x87 => Value::List(self.pop_last(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b'}' => Value::Dict(Vec::new()),                    // EMPTY_DICT
            b'Q' => Value::Persistent(self.pop()?),             // BINPERSID
            // GLOBAL
            b'c' => global(self.line()?, self.line()?)?,
            // INST, which no recent Python writes, also names a global.
            b'i' => global(self.line()?, self.line()?).and(Err(malformed("it uses INST")))?,
            // STACK_GLOBAL
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.values[id]) {
                [&Value::Text(name), &Value::Text(module)] => global(module, name)?,
                _ => return Err(malformed("a global's name is not text")),
            },
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let (arguments, class) = (self.pop()?, self.pop()?);
                Value::Object { class, arguments, items: Vec::new(), state: None }
            }
            _ => return Err(malformed(&format!("it uses the unknown opcode {opcode:#04x}"))),
        })
    }

    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let split = usize::try_from(len).ok().and_then(|len| self.input.split_at_checked(len));
        let (taken, rest) = split.ok_or_else(|| malformed("it is cut short"))?;
        self.input = rest;
        Ok(taken)
    }

    fn unsigned(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// A length-prefixed run of bytes.
    fn counted(&mut self, length_bytes: u64) -> Result<&'a [u8]> {
        let len = self.unsigned(length_bytes)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.input.iter().position(|&byte| byte == b'\n').unwrap_or(self.input.len());
        let line = &self.take(len as u64 + 1)?[..len];
        str::from_utf8(line).map_err(|_| malformed("a global's name is not text"))
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(underflow)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(underflow)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(underflow)?)
    }

    fn remember(&mut self, key_bytes: u64) -> Result<()> {
        let key = self.unsigned(key_bytes)?;
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key_bytes: u64) -> Result<()> {
        let key = self.unsigned(key_bytes)?;
        let id = self.memo.get(&key).ok_or_else(|| malformed("it recalls an unknown value"))?;
        self.stack.push(*id);
        Ok(())
    }

    fn add(&mut self, added: Vec<Id>) -> Result<()> {
        let container = self.top()?;
        let (Value::List(items) | Value::Dict(items) | Value::Object { items, .. }) =
            &mut self.values[container]
        else {
            return Err(malformed("it adds to something that is no container"));
        };
        items.extend(added);
        Ok(())
    }
}

fn global<'a>(module: &'a str, name: &'a str) -> Result<Value<'a>> {
    if builds_data(module, name) {
        return Ok(Value::Global(name));
    }
    Err(Error::input(
        format!(
            "refused: loading this pickle would run code ({module:.80}.{name:.80}); none was run"
        ),
        "save only tensors, in dicts and lists, or use safetensors",
    ))
}

fn signed(bytes: &[u8]) -> Value<'_> {
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    let value = bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte));
    if bytes.len() <= 8 { Value::Int(value) } else { Value::Opaque }
}

fn text(bytes: &[u8]) -> Value<'_> {
    str::from_utf8(bytes).map_or(Value::Bytes(bytes), Value::Text)
}

fn underflow() -> Error {
    malformed("it takes a value that is not there")
}

pub fn malformed(cause: &str) -> Error {
    damaged(format!("the pickle is damaged: {cause}"))
}

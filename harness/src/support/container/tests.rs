use std::io::Write;

use super::*;

const SAMPLES: [&str; 10] = [
    "f32.safetensors",
    "bf16.safetensors",
    "plain.npz",
    "deflated.npz",
    "fortran-big-endian.npz",
    "plain.pt",
    "views.pt",
    "nested.pt",
    "numpy.pt",
    "numpy.pkl",
];

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../golden/captures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Every number under `key`, in row-major order.
fn numbers(node: &Node, key: Option<&str>) -> Result<Vec<f32>> {
    let join = |parts: &mut dyn Iterator<Item = Result<Vec<f32>>>| {
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    };
    match (node, key) {
        (Node::Dict(entries), _) => join(
            &mut entries.iter().map(|(name, node)| numbers(node, key.filter(|key| key != name))),
        ),
        (Node::List(items), None) => join(&mut items.iter().map(|item| numbers(item, None))),
        (Node::Int(value), None) => Ok(vec![*value as f32]),
        (Node::Tensor(tensor), None) => match *tensor.shape() {
            [] => Ok(Vec::new()),
            [_] if tensor.element.is_float() => tensor.floats(),
            [_] => Ok(tensor.integers()?.into_iter().map(|id| id as f32).collect()),
            [len, ..] => {
                let parts =
                    Tensor::row_major((0..len.min(9)).map(|n| tensor.select(0, n)).collect())?;
                join(&mut parts.into_iter().map(|part| numbers(&part.into(), None)))
            }
        },
        _ => Ok(Vec::new()),
    }
}

fn ids_and_values(file: &[u8]) -> Result<[Vec<f32>; 2]> {
    let Contents::Tree(tree) = read(&Bytes::from_vec(file.to_vec()))? else { panic!("not a tree") };
    Ok([numbers(&tree, Some("ids"))?, numbers(&tree, Some("values"))?])
}

fn refusal(file: &[u8]) -> String {
    ids_and_values(file).unwrap_err().to_string()
}

fn safetensors(header: &str, data_len: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_len]].concat()
}

fn torch_file(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("archive/data.pkl", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(pickle).unwrap();
    zip.finish().unwrap().into_inner()
}

#[test]
fn every_format_gives_the_numbers_that_were_saved() {
    let expected = [
        (0..6u8).map(f32::from).collect(),
        (0..24u8).map(|n| f32::from(n) / 2.0).collect::<Vec<_>>(),
    ];
    for name in SAMPLES {
        assert_eq!(ids_and_values(&sample(name)).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for name in SAMPLES.into_iter().chain(["llama-cpp.kld"]) {
        let file = sample(name);
        // The last bytes of a zip archive only say that it has no comment.
        for len in 0..file.len() - 2 {
            assert!(read(&Bytes::from_vec(file[..len].to_vec())).is_err(), "{name} cut to {len}");
        }
    }
    assert_eq!(refusal(b""), "the file is empty");
    assert!(refusal(&sample("plain.pt")[..900]).contains("cut short"));
    assert!(refusal(&sample("f32.safetensors")[..250]).contains("cut short"));
}

#[test]
fn a_flipped_bit_in_an_archive_is_not_taken_for_data() {
    for name in ["plain.npz", "nested.pt"] {
        let mut file = sample(name);
        let at = file.windows(4).position(|bytes| bytes == 11.5f32.to_le_bytes()).unwrap();
        file[at] ^= 1;
        assert!(refusal(&file).contains("damaged"), "{name}");
    }
}

#[test]
fn a_lying_header_is_refused_before_anything_is_allocated() {
    let entry = |shape: &str, offsets: &str| {
        safetensors(
            &format!(r#"{{"a":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}}}"#),
            8,
        )
    };
    assert!(refusal(&entry("[4294967296,4294967296]", "[0,8]")).contains("shape is wrong"));
    assert!(refusal(&entry("[1]", "[0,8]")).contains("takes 4 bytes, not 8"));
    assert!(refusal(&entry("[2]", "[0,18446744073709551615]")).contains("cut short"));
    assert!(refusal(&entry("[1]", "[4,8]")).contains("gap"));
    assert!(refusal(b"\xff\xff\xff\xff\xff\xff\xff\x7f{\"a\":1}").contains("past the limit"));
}

#[test]
fn a_huge_column_major_array_of_an_unknown_type_is_not_copied() {
    let claimed = npy::array(Bytes::from_vec(Vec::new()), ">u5", true, vec![8_777_777, 7777]);
    let matrices = Tensor::row_major(vec![claimed.unwrap()]).unwrap();
    assert!(matrices[0].select(0, 0).floats().is_err());
}

#[test]
fn a_pickle_that_would_run_code_is_refused() {
    let pickles: [&[u8]; 4] = [
        b"\x80\x02cposix\nsystem\nX\x04\0\0\0true\x85R.",
        b"\x80\x04\x8c\x08builtins\x8c\x04eval\x93\x8c\x011\x85R.",
        b"\x80\x04\x8c\x0ctorch._utils\x8c\x1e_rebuild_tensor.__globals__.os\x93.",
        b"\x80\x02(X\x04\0\0\0trueios\nsystem\n.",
    ];
    for pickle in pickles {
        assert!(refusal(pickle).contains("would run code"));
        assert!(refusal(&torch_file(pickle)).contains("would run code"));
    }
}

#[test]
fn a_pickle_that_never_ends_is_refused() {
    let holds_itself = b"\x80\x02]q\0h\0a.";
    assert!(refusal(holds_itself).contains("nesting"));
    let doubles_30_times = [&b"\x80\x02)"[..], &b"q\0h\0\x86".repeat(30), b"."].concat();
    assert!(refusal(&doubles_30_times).contains("number of values"));
}

#[test]
fn llama_cpp_codes_are_scaled_and_clipped_ones_dropped() {
    let Ok(Contents::LlamaCpp(file)) = read(&Bytes::from_vec(sample("llama-cpp.kld"))) else {
        panic!("not recognised");
    };
    assert_eq!((file.prompt_len, file.steps), (3, 1));
    assert_eq!(file.step(0, 0).unwrap(), [(1, -8.0), (2, -1.0)]);
}

#[test]
fn other_files_are_named() {
    assert!(refusal(b"version https://git-lfs.github.com/spec/v1\n").contains("Git LFS"));
    assert!(refusal(b"Output 0: hello there\n").contains("text, not a capture"));
}

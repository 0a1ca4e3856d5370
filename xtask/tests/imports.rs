//! Each folder of `harness/src` imports only what the table allows, and no files of the crate or
//! of the Python package import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};

/// Besides `support`, and `data` for all after it.
const ALLOWED: [(&str, &str); 12] = [
    ("support", ""),
    ("data", ""),
    ("worker", ""),
    ("model", ""),
    ("reference", "model worker"),
    ("device", "model worker reference"),
    ("judge", ""),
    ("diagnose", "model reference judge"),
    ("report", ""),
    ("pipeline", "worker model reference device judge diagnose report"),
    ("tools", "worker model reference device judge diagnose report pipeline"),
    ("cli", "worker model reference device judge diagnose report pipeline tools"),
];

type Names = Vec<String>;
type Graph = BTreeMap<Names, BTreeSet<Names>>;

#[derive(Default)]
struct File {
    /// By the name that a `use` brings in.
    imports: BTreeMap<String, Names>,
    /// A re-export is not among these: it only leads to the file that defines the item.
    paths: Vec<Names>,
}

impl File {
    fn import(&mut self, mut path: Names, tree: &syn::UseTree, is_export: bool) {
        let (last, name) = match tree {
            syn::UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.import(path, &it.tree, is_export);
            }
            syn::UseTree::Group(it) => {
                return it.items.iter().for_each(|tree| self.import(path.clone(), tree, is_export));
            }
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(it) => (&it.ident, None),
            syn::UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        self.imports.insert(name.unwrap_or(path[path.len() - 1].clone()), path.clone());
        self.paths.extend((!is_export).then_some(path));
    }
}

impl Visit<'_> for File {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(Vec::new(), &item.tree, !matches!(item.vis, syn::Visibility::Inherited));
    }

    /// Modules with a body are tests, or private to their file.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Names = path.segments.iter().map(|it| it.ident.to_string()).collect();
        self.paths.extend((names.len() > 1).then_some(names));
        visit::visit_path(self, path);
    }
}

fn read(dir: &Path, module: &[String], files: &mut BTreeMap<Names, File>) {
    for path in std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let is_test = ["tests", "mock", "samples", "main"].contains(&&*stem);
        let is_root = ["mod", "lib"].contains(&&*stem);
        let own: Names = module.iter().cloned().chain((!is_root).then_some(stem)).collect();
        if path.is_dir() {
            read(&path, &own, files);
        } else if path.extension().is_some_and(|it| it == "rs") && !is_test {
            let source = syn::parse_file(&std::fs::read_to_string(&path).unwrap()).unwrap();
            files.entry(own).or_default().visit_file(&source);
        }
    }
}

/// The file that defines what `path` names in `module`. None for another crate's item.
fn resolve(files: &BTreeMap<Names, File>, mut module: Names, path: &[String]) -> Option<Names> {
    for (index, name) in path.iter().enumerate() {
        let child = [&module[..], std::slice::from_ref(name)].concat();
        let imported = files.get(&module)?.imports.get(name).filter(|it| it[0] != *name);
        match (name.as_str(), imported) {
            ("crate", _) => module.clear(),
            ("super", _) => drop(module.pop()),
            ("self", _) => {}
            _ if files.contains_key(&child) => module = child,
            (_, Some(source)) => {
                return resolve(files, module, &[source, &path[index + 1..]].concat());
            }
            (_, None) => return (index > 0).then_some(module),
        }
    }
    Some(module)
}

fn graph() -> Graph {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../harness/src"), &[], &mut files);
    let targets = |(module, file): (&Names, &File)| {
        let all = file.paths.iter().filter_map(|path| resolve(&files, module.clone(), path));
        (module.clone(), all.filter(|target| target != module).collect())
    };
    files.iter().map(targets).collect()
}

/// The relative imports of each Python module, those inside functions too. An import under
/// `if TYPE_CHECKING:` never runs, and so is left out.
fn read_python(dir: &Path, package: &[String], graph: &mut Graph) {
    for path in std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let own = [package, &[path.file_stem().unwrap().to_str().unwrap().to_owned()]].concat();
        if path.is_dir() {
            read_python(&path, &own, graph);
        } else if path.extension().is_some_and(|it| it == "py") {
            let source = std::fs::read_to_string(&path).unwrap();
            let blocks = source.split("\n\n").filter(|it| !it.starts_with("if TYPE_CHECKING:"));
            let lines = blocks.flat_map(str::lines);
            graph.insert(own, lines.flat_map(|line| python_imports(package, line)).collect());
        }
    }
}

/// What `from .a import b` may name: the module `a`, the package `a`, or its module `b`.
fn python_imports(package: &[String], line: &str) -> Vec<Names> {
    let import = line.trim().strip_prefix("from .").and_then(|it| it.split_once(" import "));
    let Some((source, names)) = import else { return Vec::new() };
    let relative = source.trim_start_matches('.');
    let mut module = package[..package.len() - (source.len() - relative.len())].to_vec();
    module.extend(relative.split_terminator('.').map(String::from));
    let names = names.split(", ").filter_map(|name| name.split(' ').next());
    let children = names.chain((!relative.is_empty()).then_some("__init__"));
    children.map(|name| [&module[..], &[name.into()]].concat()).chain([module.clone()]).collect()
}

fn in_circles(graph: &Graph) -> Names {
    let found = graph.keys().filter(|it| leads_to(graph, it, it, &mut BTreeSet::new()));
    found.map(|it| it.join("/")).collect()
}

fn leads_to(graph: &Graph, from: &Names, goal: &Names, seen: &mut BTreeSet<Names>) -> bool {
    let mut next = graph.get(from).into_iter().flatten();
    next.any(|it| it == goal || seen.insert(it.clone()) && leads_to(graph, it, goal, seen))
}

#[test]
fn folders_import_only_what_the_table_allows() {
    let (graph, allowed) = (graph(), BTreeMap::from(ALLOWED));
    assert!(graph.values().map(BTreeSet::len).sum::<usize>() > 500, "imports were not found");
    for (module, targets) in graph.iter().filter(|(module, _)| !module.is_empty()) {
        let own = module[0].as_str();
        let listed = allowed.get(own).unwrap_or_else(|| panic!("{own} is not in the table"));
        for target in targets {
            let other = target.first().map_or("the crate's root", String::as_str);
            let is_shared = other == "support" || other == "data" && own != "support";
            assert!(
                other == own || is_shared || listed.split(' ').any(|it| it == other),
                "{} imports {}",
                module.join("::"),
                target.join("::")
            );
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(in_circles(&graph()), Names::new());
}

#[test]
fn no_python_modules_import_each_other_in_a_circle() {
    let mut graph = Graph::new();
    let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../harness/workers/logitdiff");
    read_python(&package, &[], &mut graph);
    assert_eq!(in_circles(&graph), Names::new());

    let folder = ["vllm".to_owned()];
    let job = graph.get_mut(&[&folder[..], &["job".into()]].concat()).unwrap();
    job.extend(python_imports(&folder, "        from .startup import start"));
    assert!(in_circles(&graph).contains(&"vllm/platform".into()), "a planted circle is found");
}

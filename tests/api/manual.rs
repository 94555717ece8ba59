//! The manual's links must work both in the repository and on docs.rs.

use std::fs;
use std::path::Path;

#[test]
fn every_page_is_a_module_and_links_by_label() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let modules = fs::read_to_string(root.join("src/manual.rs")).unwrap();
    let mut links = 0;
    for file in fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path()) {
        let Some(page) = file.file_name().unwrap().to_str().unwrap().strip_suffix(".md") else {
            continue;
        };
        assert!(modules.contains(&format!("    {page} = ")), "{page} is not in src/manual.rs");
        let text = fs::read_to_string(&file).unwrap();
        assert!(!text.contains(".md)") && !text.contains(".md#"), "{page} links to a file inline");
        for label in modules.lines().filter_map(|line| line.strip_suffix("\",")) {
            let (target, label) = label.trim().split_once(" = \"").unwrap();
            let is_defined = text.contains(&format!("\n[{label}]: {target}.md\n"));
            assert_eq!(text.contains(&format!("[{label}]")), is_defined, "[{label}] in {page}");
            links += usize::from(is_defined);
        }
    }
    assert!(links > 0);
}

//! Corrupt selections, and corrupt files of the formats that we parse ourselves.

use ndlake_core::Selection;
use ndlake_formats::ImportOptions;
use ndlake_tests::mutation::survives;
use ndlake_tests::sql::Sql;
use ndlake_tests::store::TestStore;
use ndlake_tests::{chunked, commit, floats, noise};

#[test]
fn selections() {
    let lake = TestStore::default().place().open();
    commit(&lake, |tx| tx.write("x", &floats(&[9, 4, 3], noise(0, 108)), &chunked(&[4, 4, 2])));
    let tensor = lake.head().unwrap().tensor("x").unwrap();
    let sql = Sql::new(&lake);
    let texts = ["0:10,::2,-1", "[..., None, 2:-9:-1]", "-3::3, 1, ...", "1:3:2:2, 0 | (::4, 0:2:2:1)"];
    survives(1500, |mutation| {
        let text =
            String::from_utf8_lossy(&mutation.of_bytes(texts[mutation.pick(texts.len())].as_bytes())).into_owned();
        if text.contains('|') {
            return sql.batches(&format!("SELECT * FROM slice('x', '{}')", text.replace('\'', "''"))).is_ok();
        }
        Selection::parse(&text, tensor.shape()).and_then(|selection| tensor.read(&selection)).is_ok()
    });
}

#[test]
fn text_and_npy_files() {
    let header = format!("{:117}\n", "{'descr': '<i2', 'fortran_order': True, 'shape': (2, 3), }");
    let npy = [&b"\x93NUMPY\x01\x00\x76\x00"[..], header.as_bytes(), &[7; 12]].concat();
    let files: [(&str, &[u8]); 9] = [
        ("a.csv", b"A title\nx,\"y, z\",w\n1,2.5,-3\n4,\"5\",nan\r\n"),
        ("a.csv", b"day;user;value\n0;1;2,5\n3;4;-1e3\n"),
        ("a.tsv", b"\xff\xfe1\0\t\x002\0\n\x003\0\t\x004\0\n\0"),
        ("a.tns", b"# shape: 4 5\n# dtype: int16\n1 2 3\n4 5 -6\n"),
        ("a.tns", b"sptensor\n3\n2 3 4\n2\n1 1 1 0.5\n2 3 4 7\n"),
        ("a.mtx", b"%%MatrixMarket matrix coordinate complex hermitian\n3 3 2\n1 1 2 0\n3 2 4 -5\n"),
        ("a.mtx", b"%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n2\n3\n"),
        ("a.mtx", b"%%MatrixMarket matrix array real general\n1 2\n1\n2\n"),
        ("a.npy", &npy),
    ];
    let folder = tempfile::tempdir().unwrap();
    survives(2500, |mutation| {
        let (name, bytes) = files[mutation.pick(files.len())];
        let path = folder.path().join(name);
        std::fs::write(&path, mutation.of_bytes(bytes)).unwrap();
        let mut tx = TestStore::default().place().open().begin().unwrap();
        ndlake_formats::import(&mut tx, &[path.to_str().unwrap()], &ImportOptions::default()).is_ok()
    });
}

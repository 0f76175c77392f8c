//! SQL on tensors of every dtype against the same cells in tables in memory, which no scan reads.

use fastrand::Rng;
use ndlake_core::{Kind, LayoutChoice, RefKind, Scalar, WriteOptions};
use ndlake_tests::model::{Model, dtypes, points, ranges};
use ndlake_tests::sql::{Sql, sorted};
use ndlake_tests::*;
use proptest::prelude::{Strategy, any, prop};

/// Moderate numbers with a few extreme ones, so that statistics prune and sums mean something.
fn numbers(random: &mut Rng, mut model: Model) -> Model {
    let specials = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
    let rarity = [40, 4000][random.usize(..2)];
    let share = random.u8(60..);
    model.cells.clear();
    for point in points(&ranges(&model.shape)) {
        let mut cell = Vec::new();
        let plain = Scalar::Int((point[0] * 9 + random.u64(..9)).into());
        match (random.u32(..rarity), model.dtype.kind()) {
            (0, Kind::Float) => model.dtype.encode(Scalar::Float(specials[random.usize(..5)]), &mut cell).unwrap(),
            (0, _) | (_, Kind::Bool) => cell = model.random_cell(random),
            _ => model.dtype.encode(plain, &mut cell).unwrap(),
        }
        if random.u8(..) < share {
            model.set(point, cell);
        }
    }
    model
}

fn filter(random: &mut Rng, table: &str, has_numbers: bool, depth: u32) -> String {
    let dim = format!("{table}d{}", random.u8(..3));
    let a = random.i64(-1..10);
    let b = random.i64(0..12);
    let op = ["=", "<", "<=", ">", ">=", "<>"][random.usize(..6)];
    let literal =
        ["0", "0.0", "-0.0", "17", "40.5", "100", "-1", "'NaN'::double", "9223372036854775807"][random.usize(..9)];
    match random.u8(..if depth == 0 { 7 } else { 13 }) {
        0 | 1 if has_numbers => format!("{table}value {op} {literal}"),
        2 => format!("{dim} {}BETWEEN {a} AND {b}", ["", "NOT "][random.usize(..2)]),
        3 => format!("{dim} {}IN ({a}, {b}, 3, 7, 8)", ["", "NOT "][random.usize(..2)]),
        4 if random.bool() => format!("{dim} % 3 = 1"),
        0..7 => format!("{dim} {op} {a}"),
        7 => format!("NOT ({})", filter(random, table, has_numbers, depth - 1)),
        choice => format!(
            "({} {} {})",
            filter(random, table, has_numbers, depth - 1),
            if choice < 10 { "OR" } else { "AND" },
            filter(random, table, has_numbers, depth - 1)
        ),
    }
}

/// A query with `$a` and `$b` for tables.
fn query(random: &mut Rng, has_numbers: bool) -> String {
    let depth = random.u32(..3);
    let condition = filter(random, "", has_numbers, depth);
    let keys = ["d0", "d2", "d1 / 4, d2 / 3", "d2, d0 / 2"][random.usize(..4)];
    let on = ["a.d0 = b.d0 AND a.d1 = b.d1 AND a.d2 = b.d2", "a.d0 = b.d0 AND a.d1 = b.d2 AND a.d2 = b.d1"]
        [usize::from(random.u8(..6) == 0)];
    let sums = "count(*), count(value), sum(value), avg(value)";
    let more = ["d0 % 3", "d1, d2", "d2 / 2, d0 > 3", "d0, d0 / 2"][random.usize(..4)];
    let by = random.i64(-2..3);
    // Extreme numbers would make these depend on the order of the rows.
    let tame = "value BETWEEN 0 AND 120";
    match random.u8(..if has_numbers { 17 } else { 5 }) {
        0 => format!("SELECT * FROM $a WHERE {condition}"),
        1 => format!("SELECT count(*) FROM (SELECT d1 FROM $a WHERE {condition} LIMIT 17)"),
        2 => format!(
            "SELECT b.d0, a.d1, a.d2, a.value, b.value FROM $a a JOIN $b b ON {on} WHERE {} AND {}",
            filter(random, "a.", has_numbers, 1),
            filter(random, "b.", has_numbers, 0)
        ),
        3 => format!(
            "SELECT * FROM $a a JOIN $b b USING (d0, d1, d2) JOIN $a c USING (d0, d1, d2) WHERE {}",
            filter(random, "a.", has_numbers, 1)
        ),
        4 => format!(
            "SELECT * FROM $a a JOIN $b b ON a.d0 = b.d0 + {by} AND a.d1 = b.d1 AND a.d2 - 1 = b.d2 WHERE {} AND {}",
            filter(random, "a.", has_numbers, 1),
            filter(random, "b.", has_numbers, 0)
        ),
        7 => format!("SELECT {sums}, min(value), max(value) FROM $a"),
        8 => format!(
            "SELECT {more}, var(value), stddev_pop(value), covar_samp(value, d1), sum(value * cos(d0)), count(*) FILTER (WHERE value > 40) \
             FROM $a WHERE {tame} AND {condition} GROUP BY {more}"
        ),
        9 => format!(
            "SELECT floor(value / 7.5) + 0.0, count(*), avg(d1) FROM $a WHERE {tame} AND {condition} GROUP BY 1"
        ),
        10 => format!(
            "SELECT d0, d1, d2, value - avg(value) OVER (PARTITION BY {more}) FROM $a WHERE {tame} AND {condition}"
        ),
        11 => format!(
            "SELECT a.d1, avg(sqrt(power(a.value, 2) + power(b.value, 2))) FROM $a a JOIN $b b USING (d0, d1, d2) WHERE a.{tame} AND b.{tame} AND {} GROUP BY 1",
            filter(random, "b.", has_numbers, 1)
        ),
        12 => format!(
            "SELECT a.d0, a.d1, a.d2, a.value - m FROM $a a JOIN (SELECT d0 % 3 AS k, d2, avg(value) AS m FROM $b WHERE {tame} AND {condition} GROUP BY 1, 2) g \
             ON a.d0 % 3 = k AND a.d2 = g.d2 WHERE a.{tame}"
        ),
        // The two zeros are equal, so either may be among the first.
        13 => format!("SELECT value + 0.0 FROM $a ORDER BY value {} LIMIT 3", ["ASC", "DESC"][random.usize(..2)]),
        14 => format!(
            "SELECT d1, d2, first_value(d0 ORDER BY value + d0 / 64.0 DESC) FROM $a WHERE {tame} AND {condition} GROUP BY d1, d2"
        ),
        5 | 6 => format!("SELECT {sums}, min(value), max(value) FROM $a WHERE {condition}"),
        _ => format!("SELECT {keys}, {sums}, min(value), max(value) FROM $a WHERE {condition} GROUP BY {keys}"),
    }
}

fn is_close(a: &str, b: &str) -> bool {
    let is_float = a.contains(['.', 'e']);
    a == b
        || matches!((a.parse::<f64>(), b.parse::<f64>()), (Ok(a), Ok(b)) if is_float && (a - b).abs() <= 1e-9 * a.abs().max(1.0))
}

#[test]
fn random_queries_equal_an_in_memory_table() {
    let mut fused = [0, 0];
    let mut skipped = 0;
    for_all(48, (any::<u64>().no_shrink(), prop::sample::select(dtypes())), |(seed, dtype)| {
        let place = TestLake::disk();
        let random = &mut Rng::with_seed(seed);
        let lake = place.open();
        let mut tables = Vec::new();
        let mut options = WriteOptions::default();
        for name in ["one", "two"] {
            let shape = vec![random.u64(8..11), 9, 9];
            let model = numbers(random, Model { dtype, shape, fill: vec![0; dtype.size()], cells: Default::default() });
            if name == "one" || random.u8(..3) == 0 {
                options = model.random_options(random);
            }
            commit(&lake, |tx| tx.write("x", &model.array(), &options));
            tables.push((name, model.batch(options.layout != LayoutChoice::Ftsf, |_| true)));
        }
        let sql = Sql::new(&lake);
        tables.into_iter().for_each(|(name, rows)| sql.session.add_table(name, rows.schema(), vec![rows]).unwrap());
        for _ in 0..24 {
            let query = query(random, matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned));
            let ours = query.replace("$a", "x VERSION AS OF 1").replace("$b", "x");
            let (found, expected) =
                match (sql.batches(&ours), sql.batches(&query.replace("$a", "one").replace("$b", "two"))) {
                    (Ok(found), Ok(expected)) => (sorted(&found), sorted(&expected)),
                    (Err(a), Err(b)) if [&a, &b].iter().all(|error| error.to_string().contains("overflow")) => continue,
                    (found, expected) => {
                        panic!("seed {seed}, {dtype}: {ours}: {:?}, {:?}", found.err(), expected.err())
                    }
                };
            let differing = found.iter().zip(&expected).find(|(a, b)| !a.iter().zip(*b).all(|(a, b)| is_close(a, b)));
            assert!(
                found.len() == expected.len() && differing.is_none(),
                "seed {seed}, {dtype}, {options:?}: {ours}: {} and {} rows, {differing:?}",
                found.len(),
                expected.len()
            );
            if seed % 2 == 0 {
                let plan = sql.rows(&format!("EXPLAIN ANALYZE {ours}")).concat();
                fused = [
                    fused[0] + usize::from(plan.contains("aggregate of")),
                    fused[1] + usize::from(plan.contains("chunk by chunk")),
                ];
                skipped += usize::from(!plan.contains("chunks_skipped=0"));
            }
        }
    });
    assert!(fused.iter().all(|&count| count > 20) && skipped > 20, "{fused:?} {skipped}");
}

#[test]
fn nan_is_a_value_with_and_without_pruning() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| {
        tx.write("x", &floats(&[4], [f32::NAN, -f32::NAN, 1.0, 2.0]), &chunked(&[1]))?;
        tx.write("y", &floats(&[3], [1.0, f32::NAN, 3.0]), &chunked(&[2]))
    });
    let sql = Sql::new(&lake);
    for (filter, rows) in [("> 100", &["0", "1"][..]), ("< 2", &["2"])] {
        let before = lake.stats().chunks_read;
        assert_eq!(sql.rows(&format!("SELECT d0 FROM x WHERE value {filter} ORDER BY d0")), rows);
        assert_eq!(lake.stats().chunks_read - before, rows.len() as u64);
        let hidden_from_pruning = format!("SELECT d0 FROM x WHERE nullif(value, 7) {filter} ORDER BY d0");
        assert_eq!(sql.rows(&hidden_from_pruning), rows);
    }
    assert_eq!(sql.rows("SELECT avg(value), count(value), count(*) FILTER (WHERE value IS NULL) FROM y"), ["NaN 3 0"]);
    assert_eq!(sql.rows("SELECT avg(value), count(value), min(value), max(value) FROM y"), ["NaN 3 1.0 NaN"]);
}

#[test]
fn queries_read_only_what_they_need() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| {
        tx.write("g/x", &floats(&[40, 40], (0..1600).map(|at| at as f32)), &chunked(&[10, 10]))?;
        tx.write("scalar", &floats(&[], [7.0]), &WriteOptions::default())?;
        tx.write("empty", &floats(&[10, 20, 0], []), &WriteOptions::default())?;
        tx.create("vast", ndlake_core::DType::Int8, &[1 << 35, 1 << 36], &WriteOptions::default())
    });
    commit(&lake, |tx| tx.write_at("g/x", &[15, 15], &floats(&[1, 1], [-1.0])).and(tx.copy("g/x", "g/y")));
    lake.create_ref(RefKind::Tag, "first", 1).unwrap();
    let sql = Sql::new(&lake);
    let cases = [
        (r#"SELECT min(value), max(value), avg(value) FROM "g/x" VERSION AS OF 'first'"#, "0.0 1599.0 799.5", 0),
        (r#"SELECT sum(value) FROM "g/x" WHERE d0 < 11 AND d1 < 10"#, "22495.0", 1),
        (r#"SELECT value FROM "g/x" TIMESTAMP AS OF '2999-01-01' WHERE d0 = 15 AND d1 = 15"#, "-1.0", 1),
        (r#"SELECT sum(d0 + 0 * value) FROM "g/x" WHERE (d0 = 1 AND d1 = 1) OR (d0 = 39 AND d1 IN (1, 2))"#, "79.0", 2),
        (r#"SELECT d0 FROM "g/x" WHERE value = 1599"#, "39", 1),
        (r#"SELECT value FROM "g/x" WHERE d0 >= 30 LIMIT 1"#, "1200.0", 1),
        (
            "SELECT sum(d0 + d1 + 0 * value) FROM slice('g/x', '0:20:2:1, -1 | 0, 39 | (5, 5)', version => 1)",
            "108.0",
            3,
        ),
        (r#"SELECT sum(d0) FROM "g/x" WHERE d1 = 3"#, "780", 0),
        ("SELECT * FROM diff('g/x', 1, 2)", "15 15 615.0 -1.0", 2),
        ("SELECT name, min(value) FROM cells('g/*') WHERE name LIKE '%y' GROUP BY name", "g/y -1.0", 0),
        (
            "SELECT name, value FROM cells('**', '...') WHERE dtype = 'float32' AND d0 IS NULL AND name < 't' AND name > 'h'",
            "",
            0,
        ),
        ("SELECT sum(count) FROM chunks('g/x')", "1600", 0),
        ("SELECT value FROM scalar", "7.0", 1),
        ("SELECT count(*), max(value) FROM empty", "0 ", 0),
        ("SELECT d0, value FROM vast WHERE d0 > 7 LIMIT 1", "8 0", 0),
    ];
    for (query, expected, chunks) in cases {
        let before = lake.stats().chunks_read;
        match expected {
            "" => assert!(sql.batches(query).unwrap_err().to_string().contains("cast_to")),
            _ => assert_eq!(
                (sql.rows(query), lake.stats().chunks_read - before),
                (vec![expected.to_owned()], chunks),
                "{query}"
            ),
        }
    }
    let plan = sql.rows(r#"EXPLAIN ANALYZE SELECT value FROM "g/x" WHERE d0 = 3"#).concat();
    assert!(
        plan.contains("chunks_read=4") && plan.contains("chunks_skipped=12") && !plan.contains("bytes_fetched=0"),
        "{plan}"
    );
}

#[test]
fn history_of_one_cell_fetches_each_row_once() {
    let place = TestLake::disk();
    let states = crate::history::evolving(&place.open(), 2000, 200);
    let lake = place.open();
    let rows = Sql::new(&lake).rows("SELECT version, value FROM history('x', '7') ORDER BY version");
    assert!(rows.iter().cloned().eq((1..).zip(&states).map(|(version, state)| format!("{version} {:?}", state[7]))));
    // With the metadata cached, each of the 200 rows is one request.
    let sql = Sql::new(&lake);
    let before = lake.stats().requests;
    sql.rows("SELECT count(value) FROM history('x', '7')");
    assert_eq!(lake.stats().requests - before, 200);
}

#[test]
fn scans_equal_window_functions() {
    for_all(9, (any::<u64>().no_shrink(), 0..3u64), |(seed, axis)| {
        let place = TestLake::disk();
        let random = &mut Rng::with_seed(seed);
        let lake = place.open();
        let model = Model::random(random, ndlake_core::DType::Int16, vec![7, 9, 5]);
        commit(&lake, |tx| tx.write("x", &model.array(), &model.random_options(random)));
        let sql = Sql::new(&lake);
        for op in ["sum", "min", "max"] {
            let window = format!(
                "SELECT d0, d1, d2, {op}(value) OVER (PARTITION BY d{}, d{} ORDER BY d{axis}) FROM x",
                (axis + 1) % 3,
                (axis + 2) % 3
            );
            assert_eq!(
                sorted(&sql.batches(&format!("SELECT * FROM scan('x', {axis}, '{op}')")).unwrap()),
                sorted(&sql.batches(&window).unwrap())
            );
        }
    });
}

#[test]
fn a_float_scan_does_not_depend_on_the_partitions() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[60, 8], noise(1, 480)), &chunked(&[7, 2])));
    let sql = Sql::new(&lake);
    let [one, five] = [1, 5].map(|partitions| {
        sql.rows(&format!("SET datafusion.execution.target_partitions = {partitions}"));
        sql.rows("SELECT value FROM scan('x', 'd0', 'product') ORDER BY d1, d0")
    });
    let product: f64 = noise(1, 480).iter().step_by(8).map(|&value| f64::from(value)).product();
    assert!(one == five && (one[59].parse::<f64>().unwrap() / product - 1.0).abs() < 1e-12);
}

#[test]
fn insert_makes_one_version_or_none() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[4], [1.0, 2.0, 3.0, 4.0]), &chunked(&[2])));
    let sql = Sql::new(&lake);
    let planned = sql.runtime.block_on(sql.session.sql("INSERT INTO x SELECT d0, value + 1 FROM x")).unwrap();
    assert_eq!(sql.rows("INSERT INTO x SELECT d0, value * 10 FROM x WHERE d0 IN (0, 3)"), ["2"]);
    assert!(
        sql.runtime.block_on(planned.collect()).unwrap_err().to_string().contains("conflict"),
        "it read what has changed since"
    );
    for (values, cause) in [
        ("(4, 1)", "out of range"),
        ("(-1, 1)", "negative"),
        ("(1, 1), (1, 2)", "more than once"),
        ("(1, NULL)", "null"),
    ] {
        let error = sql.batches(&format!("INSERT INTO x VALUES {values}")).unwrap_err().to_string();
        assert!(error.to_lowercase().contains(cause), "{error}");
    }
    assert_eq!((read_floats(&lake, "main", "x", ""), lake.versions().unwrap().len()), (vec![10.0, 2.0, 3.0, 40.0], 2));
}

//! A panic in a query's thread is an error, and never the end of the rows.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use ndlake_datafusion::{Session, lake_error, run};
use ndlake_tests::*;

/// A session with the function `trip`, which gives its argument back and panics at the last row of `x`.
fn tripping_session(place: &TestLake) -> Session {
    let trip = |arguments: &[ColumnarValue]| {
        let indices = arguments[0].to_array(1)?;
        assert!(!indices.as_primitive::<Int64Type>().values().contains(&49_999), "tripped");
        Ok(arguments[0].clone())
    };
    let session = Session::new(&place.open()).unwrap();
    let function = create_udf("trip", vec![DataType::Int64], DataType::Int64, Volatility::Volatile, Arc::new(trip));
    session.context().register_udf(function);
    session
}

#[test]
fn a_query_that_panics_fails_and_stores_nothing() {
    let place = TestLake::disk();
    commit(&place.open(), |tx| tx.write("x", &floats(&[50_000], noise(1, 50_000)), &chunked(&[5000])));
    for query in [
        "SELECT trip(d0) FROM x",
        "SELECT trip(d0) % 7, count(*) FROM x GROUP BY 1",
        "SELECT trip(d0) FROM x ORDER BY value",
        "INSERT INTO x SELECT trip(d0), value + 1 FROM x",
        "CREATE TABLE y AS SELECT trip(d0) AS d0, value FROM x",
    ] {
        let session = tripping_session(&place);
        let rows =
            run(async move { session.sql(query).await.map_err(lake_error)?.collect().await.map_err(lake_error) });
        assert!(rows.as_ref().is_err_and(|error| error.to_string().contains("tripped")), "{query}: {:?}", rows.err());
        assert_eq!(place.open().versions().unwrap().len(), 1, "{query}");
    }
}

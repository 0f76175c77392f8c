/**
 * The Spark connector. Users name {@link ndlake.spark.LakeCatalog} as a catalog, or {@link
 * ndlake.spark.LakeSource} as {@code format("ndlake")}.
 *
 * <p>This code only translates Spark's calls. Every rule about data is in the Rust module {@code
 * ndlake_engines::connector}, which also defines the JSON and the bytes that pass between the two.
 */
package ndlake.spark;

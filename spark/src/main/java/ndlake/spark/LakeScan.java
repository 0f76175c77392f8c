package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.Arrays;
import java.util.OptionalLong;
import org.apache.spark.sql.connector.expressions.Expressions;
import org.apache.spark.sql.connector.expressions.NamedReference;
import org.apache.spark.sql.connector.expressions.filter.Predicate;
import org.apache.spark.sql.connector.metric.CustomMetric;
import org.apache.spark.sql.connector.read.Batch;
import org.apache.spark.sql.connector.read.InputPartition;
import org.apache.spark.sql.connector.read.PartitionReaderFactory;
import org.apache.spark.sql.connector.read.Statistics;
import org.apache.spark.sql.connector.read.SupportsReportStatistics;
import org.apache.spark.sql.connector.read.SupportsRuntimeV2Filtering;
import org.apache.spark.sql.connector.read.streaming.MicroBatchStream;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;

/** A query of one table. */
final class LakeScan implements SupportsReportStatistics, SupportsRuntimeV2Filtering {
  /**
   * A join's filters, from {@link #filter} to the {@link #toBatch} that follows it. Spark may share
   * a scan among plans, so they must not last longer.
   */
  private static final ThreadLocal<JsonNode> HINTS = new ThreadLocal<>();

  private final Source source;
  private final StructType tableSchema;
  private final ObjectNode query;
  private final String notes;
  private final StructType schema;
  private final long rows;

  LakeScan(Source source, StructType tableSchema, ObjectNode query, String notes) {
    JsonNode estimate = Json.ask("estimate", Json.object("source", source.json(), "query", query));
    this.source = source;
    this.tableSchema = tableSchema;
    this.query = query;
    this.notes = notes;
    this.schema = Json.schemaIn(estimate);
    this.rows = estimate.get("rows").asLong();
    checkTypes();
  }

  /** A read's options can lead to other columns than Spark has planned with. */
  private void checkTypes() {
    for (StructField own : source.schema().fields()) {
      for (StructField planned : tableSchema.fields()) {
        if (own.name().equals(planned.name()) && !own.dataType().sameType(planned.dataType())) {
          throw new LakeException(
              "the column \"%s\" of %s is %s, and not %s; load it with format(\"ndlake\"), and no schema"
                  .formatted(own.name(), source, own.dataType().sql(), planned.dataType().sql()));
        }
      }
    }
  }

  @Override
  public StructType readSchema() {
    return schema;
  }

  @Override
  public String description() {
    return notes.isEmpty() ? source.toString() : source + ", " + notes;
  }

  private record Estimate(OptionalLong sizeInBytes, OptionalLong numRows) implements Statistics {}

  @Override
  public Statistics estimateStatistics() {
    long bytes = (long) ((double) rows * Math.max(schema.defaultSize(), 1));
    return new Estimate(OptionalLong.of(bytes), OptionalLong.of(rows));
  }

  @Override
  public NamedReference[] filterAttributes() {
    boolean isOpen = !query.has("aggregation") && !query.has("limit");
    return Arrays.stream(schema.fieldNames())
        .filter(name -> isOpen)
        .map(name -> Expressions.column("`" + name.replace("`", "``") + "`"))
        .toArray(NamedReference[]::new);
  }

  @Override
  public void filter(Predicate[] predicates) {
    HINTS.set(new Terms(Times.sessionZone()).ofAll(predicates));
  }

  /** Equal batches let Spark reuse a broadcast, which a join's filter comes from. */
  private record Read(Source source, JsonNode query, StructType schema) implements Batch {
    @Override
    public InputPartition[] planInputPartitions() {
      return Part.plan(source.json(), query);
    }

    @Override
    public PartitionReaderFactory createReaderFactory() {
      return new LakeReader.Factory(source.pin().toString(), schema);
    }
  }

  @Override
  public Batch toBatch() {
    JsonNode hints = HINTS.get();
    HINTS.remove();
    return new Read(source, hints == null ? query : query.deepCopy().set("hints", hints), schema);
  }

  @Override
  public MicroBatchStream toMicroBatchStream(String checkpoint) {
    return new LakeStream(source, tableSchema, query, schema);
  }

  @Override
  public ColumnarSupportMode columnarSupportMode() {
    return ColumnarSupportMode.SUPPORTED;
  }

  @Override
  public CustomMetric[] supportedCustomMetrics() {
    return Metrics.all();
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof LakeScan scan && source.equals(scan.source) && query.equals(scan.query);
  }

  @Override
  public int hashCode() {
    return query.hashCode();
  }

  @Override
  public String toString() {
    return description();
  }
}

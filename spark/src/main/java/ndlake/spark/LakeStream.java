package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.spark.sql.connector.read.InputPartition;
import org.apache.spark.sql.connector.read.PartitionReaderFactory;
import org.apache.spark.sql.connector.read.streaming.MicroBatchStream;
import org.apache.spark.sql.connector.read.streaming.Offset;
import org.apache.spark.sql.connector.read.streaming.ReadAllAvailable;
import org.apache.spark.sql.connector.read.streaming.ReadLimit;
import org.apache.spark.sql.connector.read.streaming.SupportsTriggerAvailableNow;
import org.apache.spark.sql.types.StructType;

/** The cells that each new version changes. */
final class LakeStream implements MicroBatchStream, SupportsTriggerAvailableNow {
  private final Source source;
  private final StructType tableSchema;
  private final JsonNode query;
  private final StructType schema;

  /** Where a stream ends that takes only what was there when it started; else null. */
  private JsonNode last;

  LakeStream(Source source, StructType tableSchema, JsonNode query, StructType schema) {
    this.source = source;
    this.tableSchema = tableSchema;
    this.query = query;
    this.schema = schema;
  }

  private static final class Position extends Offset {
    private final JsonNode fields;

    Position(JsonNode fields) {
      this.fields = fields;
    }

    @Override
    public String json() {
      return fields.toString();
    }
  }

  /** The limit that the option maxVersionsPerTrigger sets. */
  private record ByOptions() implements ReadLimit {}

  @Override
  public Offset initialOffset() {
    return new Position(Json.ask("firstOffset", source.json()));
  }

  private JsonNode next(Offset after, boolean takesAll) {
    ObjectNode request = Json.object("stream", source.json(), "until", last, "takesAll", takesAll);
    return Json.ask("nextOffset", request.set("after", Json.parse(after.json())));
  }

  @Override
  public void prepareForTriggerAvailableNow() {
    last = next(initialOffset(), true);
  }

  @Override
  public ReadLimit getDefaultReadLimit() {
    return new ByOptions();
  }

  @Override
  public Offset latestOffset(Offset start, ReadLimit limit) {
    return new Position(next(start, limit instanceof ReadAllAvailable));
  }

  @Override
  public Offset latestOffset() {
    throw new UnsupportedOperationException("Spark gives this kind of stream its last offset");
  }

  @Override
  public Offset deserializeOffset(String json) {
    return new Position(Json.parse(json));
  }

  @Override
  public InputPartition[] planInputPartitions(Offset start, Offset end) {
    // Spark also runs batches in which this stream has not moved.
    if (start.equals(end)) {
      return new InputPartition[0];
    }
    ObjectNode pin = source.pin().deepCopy();
    pin.setAll((ObjectNode) Json.parse(end.json()));
    ObjectNode changes = source.json().setAll(Json.object("pin", pin, "streamSchema", tableSchema));
    return Part.plan(changes, query);
  }

  @Override
  public PartitionReaderFactory createReaderFactory() {
    return new LakeReader.Factory(source.pin().toString(), schema);
  }

  @Override
  public void commit(Offset end) {
    // The lake keeps its versions whether or not a stream has read them.
  }

  @Override
  public void stop() {
    // A stream holds nothing open.
  }

  @Override
  public String toString() {
    return "ndlake[\"%s\"]".formatted(source.name());
  }
}

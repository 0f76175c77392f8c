package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.connector.read.InputPartition;

/** What one task reads. The plan may hold long lists of labels, so all parts share it. */
final class Part implements InputPartition {
  final Broadcast<byte[]> plan;
  final byte[] bytes;

  private Part(Broadcast<byte[]> plan, byte[] bytes) {
    this.plan = plan;
    this.bytes = bytes;
  }

  /** The parts of a query. */
  static InputPartition[] plan(JsonNode source, JsonNode query) {
    JavaSparkContext spark = Jobs.context();
    JsonNode request =
        Json.object("source", source, "query", query, "slots", spark.defaultParallelism());
    byte[][] planned = Native.planRead(request.toString());
    if (planned.length < 2) {
      return new InputPartition[0];
    }
    Broadcast<byte[]> plan = spark.broadcast(planned[0]);
    InputPartition[] parts = new InputPartition[planned.length - 1];
    for (int index = 0; index < parts.length; index++) {
      parts[index] = new Part(plan, planned[index + 1]);
    }
    return parts;
  }
}

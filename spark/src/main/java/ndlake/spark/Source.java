package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.types.StructType;

/**
 * A table at one version.
 *
 * @param pin the lake and the version, as {@link Given#pin} gives them
 * @param isSql whether the table is a catalog's, and so has the columns of ndlake's own SQL
 */
record Source(Given given, JsonNode pin, String name, boolean isSql) {
  long version() {
    return pin.get("version").asLong();
  }

  ObjectNode json() {
    return Json.object("given", given.json(), "pin", pin, "name", name, "isSql", isSql);
  }

  StructType schema() {
    return Json.schemaIn(Json.ask("describe", json()));
  }

  /** What decides the rows. A compaction changes the pin, and leaves this as it is. */
  private List<Object> identity() {
    JsonNode table = Json.parse(pin.get("mark").asText()).path("table");
    return Arrays.asList(given, table, version(), pin.get("since"), name, isSql);
  }

  /** Spark compares tables to find what it has cached. */
  @Override
  public boolean equals(Object other) {
    return other instanceof Source source && identity().equals(source.identity());
  }

  @Override
  public int hashCode() {
    return name.hashCode();
  }

  @Override
  public String toString() {
    String since = pin.hasNonNull("since") ? ", changes since " + pin.get("since") : "";
    return "\"%s\" at version %d%s".formatted(name, version(), since);
  }
}

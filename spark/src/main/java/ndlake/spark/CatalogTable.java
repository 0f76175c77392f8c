package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;
import org.apache.spark.sql.connector.read.ScanBuilder;
import org.apache.spark.sql.connector.write.LogicalWriteInfo;
import org.apache.spark.sql.connector.write.WriteBuilder;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/** A table of a catalog, at the version that the catalog had when the table was loaded. */
final class CatalogTable implements LakeTable {
  private final Source source;
  private final Supplier<Analysis> analysis;
  private final boolean isTimeTravel;
  private final StructType schema;

  /** The versions that reads with options have settled on. */
  private final Map<Given, JsonNode> pins = new ConcurrentHashMap<>();

  /** {@code analysis} gives what is known of the query that this thread is planning. */
  CatalogTable(Source source, Supplier<Analysis> analysis, boolean isTimeTravel) {
    this.source = source;
    this.analysis = analysis;
    this.isTimeTravel = isTimeTravel;
    this.schema = source.schema();
  }

  @Override
  public String name() {
    return source.name();
  }

  @Override
  @SuppressWarnings("deprecation") // Spark 3.5 still requires it.
  public StructType schema() {
    return schema;
  }

  @Override
  public Map<String, String> properties() {
    return Map.of("provider", LakeSource.NAME, "version", Long.toString(source.version()));
  }

  /** The version for a read with options. It is the table's own unless they ask for another. */
  private JsonNode pinFor(Given given) {
    // Spark 4 has already loaded the table by the options versionAsOf and timestampAsOf.
    boolean asksForAnother =
        given.has("branch")
            || (!isTimeTravel && Given.VERSION_OPTIONS.stream().anyMatch(given::has));
    if (asksForAnother) {
      return given.pin();
    }
    Given own = given.without(Given.VERSION_OPTIONS).with(Map.of("version", "" + source.version()));
    boolean keepsSince = source.pin().hasNonNull("since") && !given.has("changessince");
    return keepsSince
        ? own.with(Map.of("changesSince", source.pin().get("since").asText())).pin()
        : own.pin();
  }

  @Override
  public ScanBuilder newScanBuilder(CaseInsensitiveStringMap options) {
    analysis.get().noteRead(name());
    Given given = source.given().with(options.asCaseSensitiveMap());
    if (given.options().isEmpty()) {
      return new LakeScanBuilder(source, schema);
    }
    JsonNode pin = pins.computeIfAbsent(given, this::pinFor);
    return new LakeScanBuilder(new Source(given, pin, source.name(), true), schema);
  }

  @Override
  public WriteBuilder newWriteBuilder(LogicalWriteInfo info) {
    Target target =
        new Target(
            Target.Kind.TABLE,
            source.given(),
            name(),
            source.version(),
            analysis.get().reads(name()));
    return new LakeWrite.Builder(target, LakeWrite.Mode.APPEND, info);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof CatalogTable table && source.equals(table.source);
  }

  @Override
  public int hashCode() {
    return source.hashCode();
  }

  @Override
  public String toString() {
    return source.toString();
  }
}

package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.sql.connector.read.ScanBuilder;
import org.apache.spark.sql.connector.write.LogicalWriteInfo;
import org.apache.spark.sql.connector.write.WriteBuilder;
import org.apache.spark.sql.types.Metadata;
import org.apache.spark.sql.types.MetadataBuilder;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/** A table of a catalog, at the version that the catalog had when the table was loaded. */
final class CatalogTable implements LakeTable {
  /** Spark would put NULL in a column that an INSERT leaves out, and so erase its cells. */
  private static final Metadata MUST_BE_GIVEN =
      new MetadataBuilder()
          .putString(
              "CURRENT_DEFAULT",
              "raise_error('an INSERT must give every variable of a group; to set only some, write with format(\"ndlake\")')")
          .putString("EXISTS_DEFAULT", "NULL")
          .build();

  private final Source source;
  private final Analysis analysis;
  private final boolean isTimeTravel;
  private final StructType schema;

  /** The versions that reads with options have settled on. */
  private final Map<Given, JsonNode> pins = new ConcurrentHashMap<>();

  /** If the table {@code isWritten}, it has only the columns that an INSERT gives. */
  CatalogTable(Source source, Analysis analysis, boolean isTimeTravel, boolean isWritten) {
    JsonNode description = source.describe();
    StructType all = Json.schemaIn(description);
    this.source = source;
    this.analysis = analysis;
    this.isTimeTravel = isTimeTravel;
    this.schema = isWritten ? writable(all, description.get("columns")) : all;
  }

  private static StructType writable(StructType all, JsonNode columns) {
    StructType schema = new StructType();
    for (int index = 0; index < all.length(); index++) {
      StructField field = all.fields()[index];
      Metadata metadata =
          columns.get(index).get("isDim").asBoolean() ? Metadata.empty() : MUST_BE_GIVEN;
      if (columns.get(index).get("isWritable").asBoolean()) {
        schema = schema.add(field.name(), field.dataType(), true, metadata);
      }
    }
    return schema;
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
            Target.Kind.TABLE, source.given(), name(), source.version(), analysis.reads(name()));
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

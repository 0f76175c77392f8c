package ndlake.spark;

import java.util.Map;
import java.util.Set;
import java.util.function.Supplier;
import org.apache.spark.sql.connector.catalog.Table;
import org.apache.spark.sql.connector.catalog.TableProvider;
import org.apache.spark.sql.connector.expressions.Transform;
import org.apache.spark.sql.connector.read.ScanBuilder;
import org.apache.spark.sql.connector.write.LogicalWriteInfo;
import org.apache.spark.sql.connector.write.WriteBuilder;
import org.apache.spark.sql.sources.DataSourceRegister;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/** {@code format("ndlake")}. Spark makes one for each load or save. */
public final class LakeSource implements TableProvider, DataSourceRegister {
  static final String NAME = "ndlake";

  /**
   * With this option, a read has one column whose name is the number of the version that it would
   * read. Without a path it has none, which tells the Python package that the JAR is there.
   */
  private static final String ASK_VERSION = "ndlake.askversion";

  private Source source;

  /** Spark makes the source by its class's name. */
  public LakeSource() {}

  @Override
  public String shortName() {
    return NAME;
  }

  /** A write may go to a tensor that does not exist yet, and so brings its own schema. */
  @Override
  public boolean supportsExternalMetadata() {
    return true;
  }

  private static Given givenIn(CaseInsensitiveStringMap options) {
    if (!options.containsKey("path") || !options.containsKey("tensor")) {
      throw new LakeException(
          "give the lake to load() or save(), and the tensor with .option(\"tensor\", NAME)");
    }
    Given given = new Given(options.get("path"), Map.of(), Map.of());
    return given.with(options.asCaseSensitiveMap()).without(Set.of(ASK_VERSION));
  }

  /** The table to read. Its version is settled once. */
  private synchronized Source source(CaseInsensitiveStringMap options) {
    if (source == null) {
      Given given = givenIn(options);
      source = new Source(given, given.pin(), options.get("tensor"), false);
    }
    return source;
  }

  @Override
  public StructType inferSchema(CaseInsensitiveStringMap options) {
    if (!options.containsKey(ASK_VERSION)) {
      return source(options).schema();
    }
    return options.containsKey("path")
        ? new StructType().add(Long.toString(source(options).version()), DataTypes.LongType)
        : new StructType();
  }

  @Override
  public Table getTable(StructType schema, Transform[] partitions, Map<String, String> properties) {
    CaseInsensitiveStringMap options = new CaseInsensitiveStringMap(properties);
    return new PathTable(options, schema, () -> source(options));
  }

  /** A table that is opened only if it is read. */
  private static final class PathTable implements LakeTable {
    private final CaseInsensitiveStringMap options;
    private final StructType schema;
    private final Supplier<Source> source;

    PathTable(CaseInsensitiveStringMap options, StructType schema, Supplier<Source> source) {
      this.options = options;
      this.schema = schema;
      this.source = source;
    }

    @Override
    public String name() {
      return options.getOrDefault("tensor", "");
    }

    @Override
    @SuppressWarnings("deprecation") // Spark 3.5 still requires it.
    public StructType schema() {
      return schema;
    }

    @Override
    public ScanBuilder newScanBuilder(CaseInsensitiveStringMap unused) {
      return new LakeScanBuilder(source.get(), schema);
    }

    @Override
    public WriteBuilder newWriteBuilder(LogicalWriteInfo info) {
      Target target = new Target(Target.Kind.PATH, givenIn(options), name(), null, false);
      return new LakeWrite.Builder(target, LakeWrite.Mode.APPEND, info);
    }

    @Override
    public String toString() {
      return name();
    }
  }
}

package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.WeakHashMap;
import org.apache.spark.SparkContext;
import org.apache.spark.sql.catalyst.QueryPlanningTracker;
import org.apache.spark.sql.catalyst.analysis.NoSuchNamespaceException;
import org.apache.spark.sql.catalyst.analysis.NoSuchTableException;
import org.apache.spark.sql.connector.catalog.Identifier;
import org.apache.spark.sql.connector.catalog.NamespaceChange;
import org.apache.spark.sql.connector.catalog.StagedTable;
import org.apache.spark.sql.connector.catalog.StagingTableCatalog;
import org.apache.spark.sql.connector.catalog.SupportsNamespaces;
import org.apache.spark.sql.connector.catalog.Table;
import org.apache.spark.sql.connector.catalog.TableCatalog;
import org.apache.spark.sql.connector.catalog.TableChange;
import org.apache.spark.sql.connector.expressions.Transform;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;
import scala.Option;

/** A lake as a catalog. Each tensor is a table, and each group is a table and a namespace. */
@SuppressWarnings("deprecation") // Spark 3.5 still requires the methods that take a StructType.
public final class LakeCatalog implements StagingTableCatalog, SupportsNamespaces {
  /** Spark tells a catalog nothing of the query, but has one tracker for each. */
  private final Map<QueryPlanningTracker, Analysis> analyses =
      Collections.synchronizedMap(new WeakHashMap<>());

  private String name;
  private Given lake;

  /** Spark makes the catalog by its class's name. */
  public LakeCatalog() {}

  @Override
  public void initialize(String name, CaseInsensitiveStringMap settings) {
    if (!settings.containsKey("location")) {
      throw new LakeException(
          "set spark.sql.catalog.%s.location to the lake's folder or URL".formatted(name));
    }
    this.name = name;
    this.lake =
        new Given(settings.get("location"), Map.copyOf(settings.asCaseSensitiveMap()), Map.of());
    lake.catalog().keySet().forEach(this::hideInEventLog);
  }

  /**
   * The event log has each job's settings, and hides a secret one only if the application had it
   * from the start. This makes it count as such.
   */
  private void hideInEventLog(String setting) {
    if (Given.keyOf(setting).matches("(storage|secret)\\..*")) {
      String key = "spark.sql.catalog.%s.%s".formatted(name, setting);
      SparkContext.getOrCreate().conf().setIfMissing(key, "(set in a session)");
    }
  }

  @Override
  public String name() {
    return name;
  }

  private Analysis analysis() {
    Option<QueryPlanningTracker> query = QueryPlanningTracker.get();
    return query.isEmpty()
        ? new Analysis()
        : analyses.computeIfAbsent(query.get(), unused -> new Analysis());
  }

  private static String pathOf(Identifier table) {
    List<String> parts = new ArrayList<>(List.of(table.namespace()));
    parts.add(table.name());
    return String.join("/", parts);
  }

  private Optional<Source> find(Identifier table, Map<String, String> version) {
    JsonNode pin = analysis().pin(lake.with(version));
    JsonNode exact = Json.ask("resolve", Json.object("pin", pin, "name", pathOf(table)));
    return Optional.ofNullable(exact.textValue()).map(own -> new Source(lake, pin, own, true));
  }

  private CatalogTable load(Identifier table, Map<String, String> version)
      throws NoSuchTableException {
    Source source = find(table, version).orElseThrow(() -> new NoSuchTableException(table));
    return new CatalogTable(source, this::analysis, !version.isEmpty());
  }

  @Override
  public Table loadTable(Identifier table) throws NoSuchTableException {
    return load(table, Map.of());
  }

  @Override
  public Table loadTable(Identifier table, String version) throws NoSuchTableException {
    return load(table, Map.of("version", version));
  }

  @Override
  public Table loadTable(Identifier table, long microseconds) throws NoSuchTableException {
    return load(table, Map.of("timestampAsOf", Times.instantOf(microseconds).toString()));
  }

  @Override
  public boolean tableExists(Identifier table) {
    return find(table, Map.of()).isPresent();
  }

  /** The names of one kind in a group: its "tables" or its "groups". */
  private List<String> list(String[] group, String kind) throws NoSuchNamespaceException {
    JsonNode request = Json.object("pin", analysis().pin(lake), "group", String.join("/", group));
    JsonNode contents = Json.ask("list", request);
    if (contents.isNull()) {
      throw new NoSuchNamespaceException(group);
    }
    List<String> names = new ArrayList<>();
    contents.get(kind).forEach(own -> names.add(own.asText()));
    return names;
  }

  @Override
  public Identifier[] listTables(String[] group) throws NoSuchNamespaceException {
    return list(group, "tables").stream()
        .map(own -> Identifier.of(group, own))
        .toArray(Identifier[]::new);
  }

  @Override
  public String[][] listNamespaces() throws NoSuchNamespaceException {
    return listNamespaces(new String[0]);
  }

  @Override
  public String[][] listNamespaces(String[] group) throws NoSuchNamespaceException {
    return list(group, "groups").stream()
        .map(own -> pathOf(Identifier.of(group, own)).split("/", -1))
        .toArray(String[][]::new);
  }

  @Override
  public Map<String, String> loadNamespaceMetadata(String[] group) throws NoSuchNamespaceException {
    list(group, "groups");
    return Map.of();
  }

  /** The options of a write among a new table's properties. */
  private static Map<String, String> optionsIn(Map<String, String> properties) {
    Map<String, String> options = new HashMap<>();
    properties.forEach((key, value) -> options.put(key.replaceFirst("^option\\.", ""), value));
    options.keySet().removeAll(Set.of(PROP_PROVIDER, "owner", "table_type", "version"));
    Optional.ofNullable(options.remove(TableCatalog.PROP_COMMENT))
        .ifPresent(comment -> options.putIfAbsent("message", comment));
    return options;
  }

  private NewTable stage(
      Identifier table,
      StructType schema,
      Transform[] partitions,
      Map<String, String> properties,
      LakeWrite.Mode mode) {
    if (partitions.length > 0) {
      throw new LakeException(
          "a tensor has chunks and no partitions; give those as in TBLPROPERTIES (chunks = '1,90,180')");
    }
    Optional<Source> old = find(table, Map.of());
    String path = old.map(Source::name).orElse(pathOf(table));
    Target target =
        new Target(
            Target.Kind.NEW_TABLE,
            lake.with(optionsIn(properties)),
            path,
            old.map(Source::version).orElse(null),
            false);
    return new NewTable(target, schema, mode);
  }

  @Override
  public StagedTable stageCreate(
      Identifier table, StructType schema, Transform[] partitions, Map<String, String> properties) {
    return stage(table, schema, partitions, properties, LakeWrite.Mode.CREATE);
  }

  @Override
  public StagedTable stageCreateOrReplace(
      Identifier table, StructType schema, Transform[] partitions, Map<String, String> properties) {
    return stage(table, schema, partitions, properties, LakeWrite.Mode.OVERWRITE);
  }

  @Override
  public StagedTable stageReplace(
      Identifier table, StructType schema, Transform[] partitions, Map<String, String> properties)
      throws NoSuchTableException {
    if (!tableExists(table)) {
      throw new NoSuchTableException(table);
    }
    return stageCreateOrReplace(table, schema, partitions, properties);
  }

  @Override
  public Table createTable(
      Identifier table, StructType schema, Transform[] partitions, Map<String, String> properties) {
    StagedTable created = stageCreate(table, schema, partitions, properties);
    created.commitStagedChanges();
    return created;
  }

  @Override
  public boolean dropTable(Identifier table) {
    return Json.ask("drop", Json.object("given", lake.json(), "name", pathOf(table))).asBoolean();
  }

  @Override
  public Table alterTable(Identifier table, TableChange... changes) {
    throw new LakeException("a table cannot be altered from Spark; write the new columns instead");
  }

  @Override
  public void renameTable(Identifier from, Identifier to) {
    throw new LakeException("a table cannot be renamed from Spark; use the command ndlake mv");
  }

  @Override
  public void createNamespace(String[] group, Map<String, String> metadata) {
    Json.ask("createGroup", Json.object("given", lake.json(), "name", String.join("/", group)));
  }

  @Override
  public void alterNamespace(String[] group, NamespaceChange... changes) {
    throw new LakeException("a namespace has no properties");
  }

  @Override
  public boolean dropNamespace(String[] group, boolean cascades) {
    String path = String.join("/", group);
    Json.ask("dropGroup", Json.object("given", lake.json(), "name", path, "cascades", cascades));
    return true;
  }
}

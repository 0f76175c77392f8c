package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.connector.expressions.aggregate.Aggregation;
import org.apache.spark.sql.connector.expressions.filter.Predicate;
import org.apache.spark.sql.connector.read.Scan;
import org.apache.spark.sql.connector.read.SupportsPushDownAggregates;
import org.apache.spark.sql.connector.read.SupportsPushDownLimit;
import org.apache.spark.sql.connector.read.SupportsPushDownRequiredColumns;
import org.apache.spark.sql.connector.read.SupportsPushDownV2Filters;
import org.apache.spark.sql.types.StructType;

/** Collects what Spark pushes down, as far as the native library accepts it. */
final class LakeScanBuilder
    implements SupportsPushDownV2Filters,
        SupportsPushDownAggregates,
        SupportsPushDownLimit,
        SupportsPushDownRequiredColumns {
  private final Source source;
  private final StructType schema;
  private final Terms terms = new Terms(Times.sessionZone());
  private final ObjectNode query = Json.object();
  private final List<Predicate> pushed = new ArrayList<>();

  /** What has been pushed down, in the words of EXPLAIN. */
  private final List<String> notes = new ArrayList<>();

  private String[] columns;
  private boolean hasRefusedAggregates;

  LakeScanBuilder(Source source, StructType schema) {
    this.source = source;
    this.schema = schema;
    this.columns = schema.fieldNames();
  }

  private JsonNode accepted(ArrayNode queries) {
    return Json.ask("accepts", Json.object("source", source.json(), "queries", queries));
  }

  private boolean accepts(String name, Object value) {
    ObjectNode longer = query.deepCopy().setAll(Json.object(name, value));
    return accepted(Json.array(longer)).get(0).asBoolean();
  }

  @Override
  public Predicate[] pushPredicates(Predicate[] predicates) {
    ArrayNode filters = terms.ofAll(predicates);
    ArrayNode alone = Json.array();
    filters.forEach(filter -> alone.add(Json.object("filters", Json.array(filter))));
    JsonNode answers = accepted(alone);

    List<Predicate> others = new ArrayList<>();
    for (int index = 0; index < predicates.length; index++) {
      if (answers.get(index).asBoolean()) {
        pushed.add(predicates[index]);
        query.withArray("filters").add(filters.get(index));
      } else {
        others.add(predicates[index]);
      }
    }
    notes.add("PushedFilters: " + pushed);
    return others.toArray(Predicate[]::new);
  }

  @Override
  public Predicate[] pushedPredicates() {
    return pushed.toArray(Predicate[]::new);
  }

  private JsonNode termsOf(Aggregation aggregation) {
    return Json.array(
        terms.ofAll(aggregation.groupByExpressions()),
        terms.ofAll(aggregation.aggregateExpressions()));
  }

  /** Only this call shows a mean. Spark then offers a sum and a count, which may overflow. */
  @Override
  public boolean supportCompletePushDown(Aggregation aggregation) {
    hasRefusedAggregates |= !accepts("aggregation", termsOf(aggregation));
    return false;
  }

  @Override
  public boolean pushAggregation(Aggregation aggregation) {
    if (hasRefusedAggregates || !accepts("aggregation", termsOf(aggregation))) {
      return false;
    }
    query.set("aggregation", termsOf(aggregation));
    notes.add("PushedAggregates: " + Arrays.toString(aggregation.aggregateExpressions()));
    notes.add("PushedGroupBy: " + Arrays.toString(aggregation.groupByExpressions()));
    return true;
  }

  @Override
  public boolean pushLimit(int limit) {
    if (query.has("aggregation") || !accepts("limit", limit)) {
      return false;
    }
    query.put("limit", limit);
    notes.add("PushedLimit: " + limit);
    return true;
  }

  @Override
  public void pruneColumns(StructType required) {
    columns = required.fieldNames();
  }

  @Override
  public Scan build() {
    ObjectNode whole = query.deepCopy();
    if (!query.has("aggregation")) {
      whole.setAll(Json.object("columns", columns));
    }
    return new LakeScan(source, schema, whole, String.join(", ", notes));
  }
}

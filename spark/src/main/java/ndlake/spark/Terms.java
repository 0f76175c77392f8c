package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import java.time.Duration;
import java.time.Instant;
import java.time.ZoneId;
import java.time.zone.ZoneOffsetTransition;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.Set;
import org.apache.spark.sql.connector.expressions.Cast;
import org.apache.spark.sql.connector.expressions.Expression;
import org.apache.spark.sql.connector.expressions.Extract;
import org.apache.spark.sql.connector.expressions.GeneralScalarExpression;
import org.apache.spark.sql.connector.expressions.Literal;
import org.apache.spark.sql.connector.expressions.NamedReference;
import org.apache.spark.sql.connector.expressions.aggregate.Avg;
import org.apache.spark.sql.connector.expressions.aggregate.Count;
import org.apache.spark.sql.connector.expressions.aggregate.CountStar;
import org.apache.spark.sql.connector.expressions.aggregate.Max;
import org.apache.spark.sql.connector.expressions.aggregate.Min;
import org.apache.spark.sql.connector.expressions.aggregate.Sum;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.unsafe.types.UTF8String;

/** Writes Spark's expressions as JSON. The native library decides which of them it can run. */
final class Terms {
  /** The native library reads JSON of only about four times this depth. */
  private static final int MAX_DEPTH = 30;

  private static final Set<String> COMPARISONS = Set.of("=", "<>", "<", "<=", ">", ">=", "<=>");

  /** A term that the native library refuses. */
  private static final JsonNode UNKNOWN = Json.object("call", Json.array("?", Json.array()));

  private final ZoneId zone;

  /** {@code zone} is the session's. */
  Terms(ZoneId zone) {
    this.zone = zone;
  }

  ArrayNode ofAll(Expression[] expressions) {
    return ofAll(List.of(expressions), 0);
  }

  private ArrayNode ofAll(List<Expression> expressions, int depth) {
    ArrayNode terms = Json.array();
    expressions.forEach(expression -> terms.add(of(expression, depth)));
    return terms;
  }

  private JsonNode call(String name, List<Expression> arguments, int depth) {
    return Json.object("call", Json.array(name, ofAll(arguments, depth + 1)));
  }

  private JsonNode of(Expression expression, int depth) {
    if (depth > MAX_DEPTH) {
      return UNKNOWN;
    } else if (expression instanceof Literal<?> literal) {
      return literal(literal);
    } else if (expression instanceof NamedReference column && column.fieldNames().length == 1) {
      return Json.object("column", column.fieldNames()[0]);
    } else if (expression instanceof Cast cast) {
      return Json.object("cast", Json.array(of(cast.expression(), depth + 1), cast.dataType()));
    } else if (expression instanceof Extract extract) {
      return call(extract.field(), List.of(extract.source()), depth);
    } else if (expression instanceof GeneralScalarExpression operator) {
      JsonNode local = inLocalTime(operator, depth);
      return local != null ? local : call(operator.name(), argumentsOf(operator), depth);
    }
    String aggregate = aggregateName(expression);
    return aggregate == null ? UNKNOWN : call(aggregate, List.of(expression.children()), depth);
  }

  private static String aggregateName(Expression expression) {
    if (expression instanceof CountStar || (expression instanceof Count own && !own.isDistinct())) {
      return "COUNT";
    } else if (expression instanceof Sum sum && !sum.isDistinct()) {
      return "SUM";
    } else if (expression instanceof Avg mean && !mean.isDistinct()) {
      return "AVG";
    } else if (expression instanceof Min) {
      return "MIN";
    }
    return expression instanceof Max ? "MAX" : null;
  }

  private static JsonNode literal(Literal<?> literal) {
    Object value = literal.value();
    String text = value == null ? null : value.toString();
    if (value instanceof Decimal decimal) {
      text = decimal.toJavaBigDecimal().toPlainString();
    } else if (value instanceof UTF8String bytes && !bytes.equals(UTF8String.fromString(text))) {
      return UNKNOWN;
    }
    return Json.object("literal", Json.array(text, literal.dataType()));
  }

  /** An operator's arguments. A chain of ANDs or of ORs becomes one list, however long it is. */
  private static List<Expression> argumentsOf(GeneralScalarExpression operator) {
    boolean isChain = operator.name().equals("AND") || operator.name().equals("OR");
    List<Expression> arguments = new ArrayList<>();
    Deque<Expression> left = new ArrayDeque<>(List.of(operator.children()));
    while (!left.isEmpty()) {
      Expression next = left.removeFirst();
      if (isChain
          && next instanceof GeneralScalarExpression link
          && link.name().equals(operator.name())) {
        left.addAll(List.of(link.children()));
      } else {
        arguments.add(next);
      }
    }
    return arguments;
  }

  /**
   * Spark compares times without a zone to a TIMESTAMP by casting each of them. This converts the
   * TIMESTAMP instead, which is the same unless the clocks change near it. Otherwise it is null.
   */
  private JsonNode inLocalTime(GeneralScalarExpression operator, int depth) {
    if (!(COMPARISONS.contains(operator.name())
        && operator.children()[0] instanceof Cast cast
        && cast.dataType().equals(DataTypes.TimestampType)
        && operator.children()[1] instanceof Literal<?> literal
        && literal.value() instanceof Long microseconds)) {
      return null;
    }
    Instant time = Times.instantOf(microseconds);
    Duration near = Duration.ofDays(2);
    ZoneOffsetTransition change = zone.getRules().nextTransition(time.minus(near));
    if (change != null && change.getInstant().isBefore(time.plus(near))) {
      return null;
    }
    long local = Times.local(microseconds, zone.getRules());
    JsonNode bound = Json.object("literal", Json.array("" + local, DataTypes.TimestampNTZType));
    JsonNode sides = Json.array(of(cast.expression(), depth + 1), bound);
    return Json.object("call", Json.array(operator.name(), sides));
  }
}

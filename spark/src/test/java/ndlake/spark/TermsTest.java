package ndlake.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;

import com.fasterxml.jackson.databind.JsonNode;
import java.time.Instant;
import java.time.ZoneId;
import org.apache.spark.sql.connector.expressions.Cast;
import org.apache.spark.sql.connector.expressions.Expression;
import org.apache.spark.sql.connector.expressions.Expressions;
import org.apache.spark.sql.connector.expressions.LiteralValue;
import org.apache.spark.sql.connector.expressions.filter.Or;
import org.apache.spark.sql.connector.expressions.filter.Predicate;
import org.apache.spark.sql.types.DataTypes;
import org.junit.jupiter.api.Test;

class TermsTest {
  private static JsonNode argumentsOf(Expression expression) {
    Terms terms = new Terms(ZoneId.of("America/New_York"));
    return terms.ofAll(new Expression[] {expression}).at("/0/call/1");
  }

  private static long microseconds(String time) {
    return Instant.parse(time).toEpochMilli() * 1000;
  }

  private static Predicate before(String time) {
    Expression zoned = new Cast(Expressions.column("time"), DataTypes.TimestampType);
    Expression bound = new LiteralValue<>(microseconds(time), DataTypes.TimestampType);
    return new Predicate("<", new Expression[] {zoned, bound});
  }

  @Test
  void aTimestampBecomesLocalUnlessTheClocksChangeNearIt() {
    JsonNode summer = argumentsOf(before("2024-07-01T12:00:00Z"));
    assertEquals("time", summer.at("/0/column").asText());
    assertEquals(microseconds("2024-07-01T08:00:00Z"), summer.at("/1/literal/0").asLong());
    assertEquals("timestamp", argumentsOf(before("2024-11-03T06:00:00Z")).at("/0/cast/1").asText());
  }

  @Test
  void aLongChainIsFlat() {
    Predicate chain = before("2024-07-01T12:00:00Z");
    for (int link = 1; link < 5000; link++) {
      chain = new Or(chain, before("2024-07-01T12:00:00Z"));
    }
    assertEquals(5000, argumentsOf(chain).size());
  }
}

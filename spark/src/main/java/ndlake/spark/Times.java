package ndlake.spark;

import java.time.Instant;
import java.time.ZoneId;
import java.time.temporal.ChronoUnit;
import java.time.zone.ZoneRules;
import org.apache.spark.sql.catalyst.util.DateTimeUtils;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.unsafe.types.UTF8String;
import scala.Option;

/** Spark's times, which are microseconds since 1970, and the session's zone. */
final class Times {
  private Times() {}

  static ZoneId sessionZone() {
    return DateTimeUtils.getZoneId(SQLConf.get().sessionLocalTimeZone());
  }

  static Instant instantOf(long microseconds) {
    return Instant.EPOCH.plus(microseconds, ChronoUnit.MICROS);
  }

  /** A TIMESTAMP as the TIMESTAMP_NTZ that a clock in some zone shows. */
  static long local(long microseconds, ZoneRules zone) {
    return microseconds + zone.getOffset(instantOf(microseconds)).getTotalSeconds() * 1_000_000L;
  }

  /** Rewrites a time in UTC. One without a zone is in the session's. */
  static String inUtc(String time) {
    Option<Object> parsed =
        DateTimeUtils.stringToTimestamp(UTF8String.fromString(time), sessionZone());
    if (parsed.isEmpty()) {
      throw new LakeException(
          "cannot read the time \"%s\"; write it like 2025-01-31 12:00:00".formatted(time));
    }
    return instantOf((Long) parsed.get()).toString();
  }
}

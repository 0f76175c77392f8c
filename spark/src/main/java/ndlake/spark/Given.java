package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.time.Instant;
import java.time.ZoneId;
import java.time.temporal.ChronoUnit;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import org.apache.spark.sql.catalyst.util.DateTimeUtils;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.unsafe.types.UTF8String;
import scala.Option;

/** A lake's location, its catalog's settings and the options of one read or write. */
record Given(String location, Map<String, String> catalog, Map<String, String> options) {
  /** The options that say which table is meant, or that are Spark's own. */
  private static final Set<String> NOT_PASSED_ON =
      Set.of("path", "tensor", "checkpointlocation", "queryname");

  static final Set<String> VERSION_OPTIONS = Set.of("version", "versionasof", "timestampasof");

  /** An option's name, in which letter case and underscores do not matter. */
  static String keyOf(String name) {
    return name.toLowerCase(Locale.ROOT).replace("_", "");
  }

  static ZoneId sessionZone() {
    return DateTimeUtils.getZoneId(SQLConf.get().sessionLocalTimeZone());
  }

  static Instant instantOf(long microseconds) {
    return Instant.EPOCH.plus(microseconds, ChronoUnit.MICROS);
  }

  /** Adds some options. */
  Given with(Map<String, String> more) {
    Map<String, String> all = new HashMap<>(options);
    more.forEach(
        (name, value) -> {
          if (value != null && !NOT_PASSED_ON.contains(keyOf(name)) && !name.startsWith("__")) {
            all.keySet().removeIf(other -> keyOf(other).equals(keyOf(name)));
            all.put(name, value);
          }
        });
    return new Given(location, catalog, all);
  }

  /** Leaves out the options with these keys. */
  Given without(Set<String> keys) {
    Map<String, String> others = new HashMap<>(options);
    others.keySet().removeIf(name -> keys.contains(keyOf(name)));
    return new Given(location, catalog, others);
  }

  boolean has(String key) {
    return options.keySet().stream().anyMatch(name -> keyOf(name).equals(key));
  }

  JsonNode json() {
    return Json.object("location", location, "catalog", catalog, "options", options);
  }

  /** Settles the version that the options ask for. A time without a zone is in the session's. */
  JsonNode pin() {
    Map<String, String> zoned = new HashMap<>(options);
    zoned.replaceAll((name, value) -> keyOf(name).equals("timestampasof") ? inUtc(value) : value);
    return Json.ask("pin", new Given(location, catalog, zoned).json());
  }

  private static String inUtc(String time) {
    Option<Object> parsed =
        DateTimeUtils.stringToTimestamp(UTF8String.fromString(time), sessionZone());
    if (parsed.isEmpty()) {
      throw new LakeException(
          "cannot read the time \"%s\"; write it like 2025-01-31 12:00:00".formatted(time));
    }
    return instantOf((Long) parsed.get()).toString();
  }

  /** Options may hold secrets, so no log may show them. */
  @Override
  public String toString() {
    return "options of ndlake";
  }
}

package ndlake.spark;

import org.apache.spark.sql.connector.metric.CustomMetric;
import org.apache.spark.sql.connector.metric.CustomSumMetric;
import org.apache.spark.sql.connector.metric.CustomTaskMetric;

/** What a scan shows in Spark's UI. Spark makes each metric by its class's name. */
public final class Metrics {
  private Metrics() {}

  static CustomMetric[] all() {
    return new CustomMetric[] {new ChunksRead(), new ChunksFromStatistics(), new BytesFetched()};
  }

  /** How many native tasks this process has open. SQL can call it through {@code reflect}. */
  public static int openTasks() {
    return Native.openTasks();
  }

  private record Count(String name, long value) implements CustomTaskMetric {}

  /** A task's metrics, from a number for each of {@link #all}. */
  static CustomTaskMetric[] of(long[] numbers) {
    CustomMetric[] metrics = all();
    CustomTaskMetric[] counts = new CustomTaskMetric[numbers.length];
    for (int index = 0; index < counts.length; index++) {
      counts[index] = new Count(metrics[index].name(), numbers[index]);
    }
    return counts;
  }

  private abstract static class Named extends CustomSumMetric {
    private final String name;
    private final String description;

    Named(String name, String description) {
      this.name = name;
      this.description = description;
    }

    @Override
    public String name() {
      return name;
    }

    @Override
    public String description() {
      return description;
    }
  }

  /** The chunks that were decoded. */
  public static final class ChunksRead extends Named {
    public ChunksRead() {
      super("chunksRead", "chunks read");
    }
  }

  /** The chunks whose statistics took the place of their cells. */
  public static final class ChunksFromStatistics extends Named {
    public ChunksFromStatistics() {
      super("chunksFromStatistics", "chunks answered from statistics");
    }
  }

  /** The stored bytes of the chunks that were read. */
  public static final class BytesFetched extends Named {
    public BytesFetched() {
      super("bytesFetched", "bytes fetched");
    }
  }
}

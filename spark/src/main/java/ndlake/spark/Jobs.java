package ndlake.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import java.util.stream.Stream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkContext;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.util.TaskCompletionListener;
import scala.Tuple2;

/** Runs the jobs of a write's commit, as the Rust trait {@code Cluster} describes them. */
final class Jobs implements Serializable {
  private final String write;

  Jobs(String write) {
    this.write = write;
  }

  static JavaSparkContext context() {
    return JavaSparkContext.fromSparkContext(SparkContext.getOrCreate());
  }

  /** Has Spark close a native task when its own task ends, in whichever way. */
  private static long closedWithTask(long task) {
    TaskContext.get()
        .addTaskCompletionListener((TaskCompletionListener) ended -> Native.close(task));
    return task;
  }

  private Iterator<byte[]> results(byte[] job, byte[] input) {
    long task = closedWithTask(Native.startJob(write, job, input));
    return Stream.generate(() -> Native.next(task, null)).takeWhile(Objects::nonNull).iterator();
  }

  private Iterator<byte[]> stored(byte[] writing, Iterator<Tuple2<Long, byte[]>> fragments) {
    long task = closedWithTask(Native.startStore(write, writing));
    fragments.forEachRemaining(fragment -> Native.push(task, fragment._2()));
    return List.of(Native.finish(task)).iterator();
  }

  private static long bucketOf(byte[] fragment) {
    return ByteBuffer.wrap(fragment).order(ByteOrder.LITTLE_ENDIAN).getLong();
  }

  /** Runs a job. With some {@code partitions}, its results are shuffled and stored. */
  byte[][] run(byte[] job, byte[][] inputs, byte[] writing, int partitions) {
    JavaRDD<byte[]> results =
        context().parallelize(List.of(inputs), inputs.length).flatMap(input -> results(job, input));
    if (partitions > 0) {
      results =
          results
              .keyBy(Jobs::bucketOf)
              .repartitionAndSortWithinPartitions(new HashPartitioner(partitions))
              .mapPartitions(fragments -> stored(writing, fragments));
    }
    return results.collect().toArray(byte[][]::new);
  }
}

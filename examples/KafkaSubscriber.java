// Reads completions with Apache Kafka's own Java client.
//
// java -cp 'FOLDER_OF_KAFKA_JARS/*' examples/KafkaSubscriber.java BOOTSTRAP_SERVERS TOPIC

import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

public class KafkaSubscriber {
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", arguments[0],
            "group.id", arguments[1] + ".java-example",
            "auto.offset.reset", "earliest",
            "enable.metrics.push", "false",
            // The default also shows events of transactions that were aborted.
            "isolation.level", "read_committed");
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(arguments[1]));
            while (true) {
                // After a restart the last events can come again, so make this step idempotent by the event's id.
                consumer.poll(Duration.ofSeconds(1)).forEach(record -> System.out.println(record.value()));
            }
        }
    }
}

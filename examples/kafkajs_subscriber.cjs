// Reads completions with KafkaJS (`npm install kafkajs`), which by default skips aborted transactions.
//
// node examples/kafkajs_subscriber.cjs BOOTSTRAP_SERVERS TOPIC
const { Kafka, logLevel } = require("kafkajs");

async function main(servers, topic) {
  const kafka = new Kafka({ brokers: servers.split(","), logLevel: logLevel.WARN });
  const consumer = kafka.consumer({ groupId: `${topic}.kafkajs-example` });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  // After a restart the last events can come again, so make this step idempotent by the event's id.
  await consumer.run({ eachMessage: async ({ message }) => console.log(message.value.toString()) });
}

main(...process.argv.slice(2));

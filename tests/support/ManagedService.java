import java.io.IOException;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Plugins that make a broker act like managed services. A word in a topic's name chooses the rules for it. */
public class ManagedService implements CreateTopicPolicy, AlterConfigPolicy {
    private static final long WEEK_MS = 7 * 86_400_000L;

    @Override
    public void validate(CreateTopicPolicy.RequestMetadata request) {
        if (request.topic().contains(".three-replicas.") && request.replicationFactor() != 3) {
            throw new PolicyViolationException("Topic replication factor must be 3");
        }
        check(request.topic(), request.configs().keySet(), request.configs().get("retention.ms"));
    }

    @Override
    public void validate(AlterConfigPolicy.RequestMetadata request) {
        check(request.resource().name(), request.configs().keySet(), request.configs().get("retention.ms"));
    }

    private void check(String topic, Set<String> names, String retention) {
        for (String name : names) {
            // MSK Express protects both kinds, and Redpanda Serverless the segments.
            if (name.startsWith("segment.") && topic.contains("fixed-segments")) {
                throw new InvalidConfigurationException("cannot set \"" + name + "\"");
            }
            // Event Hubs names no setting in its refusals.
            if (name.equals("min.insync.replicas") && topic.contains("fixed-quorum")) {
                throw new PolicyViolationException("Request parameters do not satisfy the configured policy.");
            }
        }
        if (retention != null && topic.contains(".one-week.") && Long.parseLong(retention) > WEEK_MS) {
            throw new PolicyViolationException("Config property 'retention.ms' is above the maximum allowed value.");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}

    /** Kafka's own check of a signed token. Like Confluent Cloud, it also wants the cluster named in an extension. */
    public static class OAuth extends OAuthBearerValidatorCallbackHandler {
        @Override
        public void handle(Callback[] callbacks) throws IOException, UnsupportedCallbackException {
            if (callbacks[0] instanceof OAuthBearerExtensionsValidatorCallback asked
                    && !"lkc-1".equals(asked.inputExtensions().map().get("logicalCluster"))) {
                asked.error("logicalCluster", "is not this cluster");
            } else {
                super.handle(callbacks);
            }
        }
    }

    /** Takes a presigned request to connect, for one key and region. It does not check the signature. */
    public static class Iam implements AuthenticateCallbackHandler {
        private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
                implements OAuthBearerToken {}

        @Override
        public void handle(Callback[] callbacks) {
            if (callbacks[0] instanceof OAuthBearerValidatorCallback asked) {
                String encoded = new String(Base64.getUrlDecoder().decode(asked.tokenValue()), StandardCharsets.UTF_8);
                String url = URLDecoder.decode(encoded, StandardCharsets.UTF_8);
                if (url.contains("Action=kafka-cluster:Connect")
                        && url.matches(".*X-Amz-Credential=MADEUPKEY/\\d{8}/eu-west-1/kafka-cluster/.*Signature=.*")) {
                    long now = System.currentTimeMillis();
                    asked.token(new Token(asked.tokenValue(), Set.of(), now + 900_000, "jobrelay", now));
                } else {
                    throw new SaslAuthenticationException("Access denied");
                }
            }
        }

        @Override
        public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

        @Override
        public void close() {}
    }
}

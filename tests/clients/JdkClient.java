import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.io.ByteArrayInputStream;

/** The default client offers `Upgrade: h2c` with every request. LangChain4j and Spring AI are built on it. */
public class JdkClient {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var body = arguments[1];
        var withLength = BodyPublishers.ofString(body);
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body.getBytes()));
        var streamed = BodyPublishers.ofString(body.replaceFirst("\\{", "{\"stream\": true, "));
        for (var publisher : java.util.List.of(withLength, chunked, streamed)) {
            var request = HttpRequest.newBuilder(URI.create("http://localhost:8000/v1/chat/completions"))
                .header("Authorization", "Bearer " + arguments[0])
                .header("Content-Type", "application/json")
                .POST(publisher)
                .build();
            System.out.println(client.send(request, BodyHandlers.ofString()).body());
        }
    }
}

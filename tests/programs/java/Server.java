import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.TreeMap;
import org.apache.catalina.startup.Tomcat;

/** Server [PORT]: a page of prices under Tomcat, on a loopback port that it prints. */
public class Server extends HttpServlet {
    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        var prices = new TreeMap<String, Integer>();
        for (int item = 0; item < 300; item++) prices.put("item " + item, item * 7 % 100);
        var page = response.getWriter();
        prices.forEach((name, price) -> page.printf("<li>%s: %d", name, price));
    }

    public static void main(String[] arguments) throws Exception {
        var tomcat = new Tomcat();
        tomcat.setPort(arguments.length > 0 ? Integer.parseInt(arguments[0]) : 0);
        tomcat.getConnector().setProperty("address", "127.0.0.1");
        Tomcat.addServlet(tomcat.addContext("", null), "prices", new Server()).addMapping("/");
        tomcat.start();
        System.out.println(tomcat.getConnector().getLocalPort());
        tomcat.getServer().await();
    }
}

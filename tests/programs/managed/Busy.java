/** Busy SECONDS: Busy.caller spends its time in Busy.hot, and a twentieth of it on loopback traffic. */
public class Busy {
    static long sink;

    /** Too large to be inlined, whatever the flags. */
    static long hot(long x) {
        for (int round = 0; round < 20000; round++) {
            x = x * 31 + (x >> 3) ^ 1; x = x * 33 + (x >> 4) ^ 2; x = x * 35 + (x >> 5) ^ 3;
            x = x * 37 + (x >> 6) ^ 4; x = x * 39 + (x >> 7) ^ 5; x = x * 41 + (x >> 8) ^ 6;
            x = x * 43 + (x >> 3) ^ 7; x = x * 45 + (x >> 4) ^ 8; x = x * 47 + (x >> 5) ^ 9;
            x = x * 49 + (x >> 6) ^ 1; x = x * 51 + (x >> 7) ^ 2; x = x * 53 + (x >> 8) ^ 3;
            x = x * 55 + (x >> 3) ^ 4; x = x * 57 + (x >> 4) ^ 5; x = x * 59 + (x >> 5) ^ 6;
            x = x * 61 + (x >> 6) ^ 7; x = x * 63 + (x >> 7) ^ 8; x = x * 65 + (x >> 8) ^ 9;
            x = x * 67 + (x >> 3) ^ 1; x = x * 69 + (x >> 4) ^ 2; x = x * 71 + (x >> 5) ^ 3;
            x = x * 73 + (x >> 6) ^ 4; x = x * 75 + (x >> 7) ^ 5; x = x * 77 + (x >> 8) ^ 6;
        }
        return x;
    }

    static void caller(int calls, long seed) {
        for (int call = 0; call < calls; call++) {
            sink += hot(seed + call);
        }
    }

    public static void main(String[] arguments) throws Exception {
        var loopback = java.net.InetAddress.getByName("127.0.0.1");
        var socket = new java.net.DatagramSocket(0, loopback);
        var packet = new java.net.DatagramPacket(new byte[1], 1, loopback, socket.getLocalPort());
        for (int round = 0; round < 20000; round++) {
            caller(round % 1000 == 0 ? 1 : 0, round);
            socket.send(packet);
        }
        System.out.println("ready");
        long end = System.nanoTime() + (long) (Double.parseDouble(arguments[0]) * 1e9);
        while (System.nanoTime() < end) {
            long start = System.nanoTime();
            caller(2, end);
            long now = System.nanoTime();
            // A pause of the whole thread must not make the traffic last longer.
            long until = now + Math.min((now - start) / 20, 200_000);
            while (System.nanoTime() < until) {
                socket.send(packet);
            }
        }
    }
}

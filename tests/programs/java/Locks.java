/** Two threads wait for a monitor that a third holds for 50 ms at a time. A fourth never runs again. */
public class Locks {
    static final Object LOCK = new Object();
    static volatile long sum;

    static void pause(long milliseconds) {
        try {
            Thread.sleep(milliseconds);
        } catch (InterruptedException unused) {
        }
    }

    static void takeBriefly() {
        synchronized (LOCK) {
            sum++;
        }
    }

    static void holdForLong() {
        synchronized (LOCK) {
            pause(50);
        }
    }

    static void work() {
        while (true) {
            takeBriefly();
            pause(2);
        }
    }

    static void stayIdle() {
        pause(600_000);
    }

    public static void main(String[] arguments) {
        new Thread(Locks::work, "worker").start();
        new Thread(Locks::work, "worker").start();
        new Thread(Locks::stayIdle, "idle").start();
        pause(100);
        System.out.println("ready");
        while (true) {
            holdForLong();
            pause(150);
        }
    }
}

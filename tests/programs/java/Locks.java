import java.util.concurrent.Phaser;

/** Two threads wait for a monitor that a third holds for 50 ms at a time. A fourth never runs again, and two more deadlock. */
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

    static void takeBoth(Object first, Object second, Phaser bothHaveOne) {
        synchronized (first) {
            bothHaveOne.arriveAndAwaitAdvance();
            synchronized (second) {
                sum++;
            }
        }
    }

    public static void main(String[] arguments) {
        Object left = new Object(), right = new Object();
        Phaser bothHaveOne = new Phaser(2);
        new Thread(() -> takeBoth(left, right, bothHaveOne), "forwards").start();
        new Thread(() -> takeBoth(right, left, bothHaveOne), "backwards").start();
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

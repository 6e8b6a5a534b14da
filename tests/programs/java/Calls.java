import java.io.DataInputStream;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.nio.charset.StandardCharsets;
import java.util.function.LongUnaryOperator;

/**
 * Calls MODE MILLISECONDS: runs one kind of call without end, and says that it is ready after that long. Tests
 * find a line by the word in its comment.
 */
public class Calls {
    static long sink;

    /** A call of `spin` takes at most one round more than this. */
    static volatile long mask = 0xfff;

    /** The number of rounds is not known to the compiler, so the loop has a safepoint, and with it a scope. */
    public static long spin(long x) {
        do { x = x * 6364136223846793005L + 1; } while ((x & mask) != 0); // spin
        return x;
    }

    static class Shop {
        void report() {
            while (true) sink = total(sink); // report
        }

        static long total(long x) {
            return spin(x) + 4096; // total
        }
    }

    static void chain() {
        new Shop().report(); // chain
    }

    interface Sided { int sides(); }
    abstract static class Shape implements Sided { abstract int area(); }
    static class Dot extends Shape { int area() { return 0; } public int sides() { return 0; } }
    static class Bar extends Shape { int area() { return 1; } public int sides() { return 2; } }
    static class Box extends Shape { int area() { return 4; } public int sides() { return 4; } }
    static class Hex extends Shape { int area() { return 9; } public int sides() { return 6; } }

    static void areas(Shape[] shapes) {
        for (Shape shape : shapes) sink += shape.area();
    }

    static void sides(Sided[] shapes) {
        for (Sided shape : shapes) sink += shape.sides();
    }

    /** The methods are so short that most samples are in a prologue, an epilogue or a dispatch stub. */
    static void edges() {
        Shape[] shapes = {new Dot(), new Bar(), new Box(), new Hex()};
        while (true) {
            areas(shapes);
            sides(shapes);
        }
    }

    static void copyOnce(long[] from, long[] to) {
        System.arraycopy(from, 0, to, 0, from.length); // copy
    }

    static void copy() {
        long[] from = new long[8192], to = new long[8192];
        while (true) copyOnce(from, to);
    }

    static long viaHandle(MethodHandle handle, long x) {
        try {
            return (long) handle.invokeExact(x);
        } catch (Throwable error) {
            throw new IllegalStateException(error);
        }
    }

    static void lambdas() throws Exception {
        MethodType type = MethodType.methodType(long.class, long.class);
        MethodHandle handle = MethodHandles.lookup().findStatic(Shop.class, "total", type);
        LongUnaryOperator lambda = x -> viaHandle(handle, x);
        while (true) sink = lambda.applyAsLong(sink);
    }

    static long same(long x) { return x; }

    static void handles() throws Exception {
        MethodType type = MethodType.methodType(long.class, long.class);
        MethodHandle handle = MethodHandles.lookup().findStatic(Calls.class, "same", type);
        while (true) sink = viaHandle(handle, sink);
    }

    static native long viaNative(long x);

    static void jni() {
        System.loadLibrary("calls");
        while (true) sink = viaNative(sink);
    }

    static class Only { long next(long x) { return x + 1; } }
    static class Second extends Only { long next(long x) { return x + 2; } }

    /** A second subclass makes wrong what the compiled caller has assumed. */
    static void stay(boolean isLast) throws Exception {
        if (isLast) {
            Class.forName("Calls$Second");
            while (true) sink = Shop.total(sink);
        }
    }

    static void assuming(Only only, boolean isLast) throws Exception {
        sink = only.next(sink);
        stay(isLast); // assuming
        sink = only.next(sink);
    }

    static void deoptimized() throws Exception {
        Only only = new Only();
        for (int left = 200000; left >= 0; left--) assuming(only, left == 0);
    }

    static class Node {
        Node left, right;
    }

    static Node grow(int depth) {
        Node node = new Node();
        if (depth > 0) {
            node.left = grow(depth - 1);
            node.right = grow(depth - 1);
        }
        return node;
    }

    static int count(Node node) {
        return node == null ? 0 : 1 + count(node.left) + count(node.right);
    }

    static void garbage() {
        Node[] kept = new Node[512];
        for (int turn = 0; ; turn++) {
            kept[turn & 511] = grow(9);
            sink += count(kept[turn * 7 & 511]);
        }
    }

    /** This class is loaded again and again, each time with the name of its caller in that of its method. */
    public static class Made implements Runnable {
        static void of_xxxxx() { spin(1); }

        public void run() { of_xxxxx(); }
    }

    static Runnable make(String caller) throws Exception {
        DataInputStream file = new DataInputStream(Calls.class.getResourceAsStream("Calls$Made.class"));
        byte[] original = new byte[file.available()];
        file.readFully(original);
        file.close();
        String text = new String(original, StandardCharsets.ISO_8859_1).replace("xxxxx", caller);
        byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
        return (Runnable) new ClassLoader() {
            Class<?> made = defineClass(null, bytes, 0, bytes.length);
        }.made.getConstructor().newInstance();
    }

    static void first(Runnable made) {
        for (long end = System.nanoTime() + 70000000; System.nanoTime() < end; ) made.run();
    }

    static void other(Runnable made) {
        for (long end = System.nanoTime() + 70000000; System.nanoTime() < end; ) made.run();
    }

    static void reuse() throws Exception {
        while (true) {
            first(make("first"));
            System.gc();
            other(make("other"));
            System.gc();
        }
    }

    /** The frames are too many for the JVM to copy them all back at once. */
    static void descend(int depth) {
        while (depth == 0) {
            Thread.yield();
            for (int turn = 0; turn < 100; turn++) sink = Shop.total(sink);
        }
        descend(depth - 1);
    }

    static void virtual(int depth) throws Exception {
        Runnable task = () -> descend(depth);
        ((Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, task)).join();
    }

    static void nap() throws Exception {
        while (true) Thread.sleep(2); // nap
    }

    public static void main(String[] arguments) throws Exception {
        // The JVM compiles the loop of `report` for the last time after 100,000 turns, and until then it may call
        // `spin` without inlining it. Short turns get that over long before the program is ready.
        if (arguments[0].equals("chain")) mask = 0x3f;
        new Thread() {
            public void run() {
                try {
                    sleep(Long.parseLong(arguments[1]));
                } catch (InterruptedException error) {
                    return;
                }
                mask = 0xfff;
                System.out.println("ready");
            }
        }.start();
        switch (arguments[0]) {
            case "chain": chain(); // top
            case "edges": edges();
            case "copy": copy();
            case "lambdas": lambdas();
            case "handles": handles();
            case "jni": jni();
            case "deoptimized": deoptimized();
            case "garbage": garbage();
            case "reuse": reuse();
            case "virtual": virtual(0);
            case "frozen": virtual(300);
            case "nap": nap();
        }
    }
}

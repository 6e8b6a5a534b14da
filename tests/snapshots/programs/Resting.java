import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;

/** Resting MODE: comes to one stack, and dumps core. The JVM compiles the methods whose names say so. */
public class Resting {
    static int sink;

    static native void viaNative();

    static native void compiledStop(int left);

    /** From now on, the process dumps core at the first instruction of this kind that a timer interrupts. */
    static native void stopAt(String kind);

    static class Shape { int compiledArea() { return 1; } }
    static class Dot extends Shape {}
    static class Bar extends Shape {}
    static class Box extends Shape { int compiledArea() { return 4; } }

    static void compiledLoop() {
        for (int left = 100000; ; left--) compiledStop(left);
    }

    /** Loading a class that overrides the method makes wrong what the compiled caller has assumed. */
    static void stay(boolean isLast) {
        if (isLast) {
            new Box();
            compiledLoop();
        }
    }

    static void compiledInlined(boolean isLast) {
        stay(isLast);
    }

    static void compiledOuter(Shape shape, boolean isLast) {
        sink += shape.compiledArea();
        compiledInlined(isLast);
    }

    static void calledBack() {
        for (int left = 30000; ; left--) compiledOuter(new Shape(), left == 0);
    }

    static void viaHandle() {
        try {
            MethodHandles.lookup().findStatic(Resting.class, "viaNative", MethodType.methodType(void.class)).invokeExact();
        } catch (Throwable error) {
            throw new IllegalStateException(error);
        }
    }

    static void compiledAreas(Shape[] shapes) {
        for (Shape shape : shapes) sink += shape.compiledArea();
    }

    static void compiledCopy(long[] numbers, int count) {
        System.arraycopy(numbers, count, numbers, 0, count);
    }

    static void edges(String kind) {
        Shape[] shapes = new Shape[999];
        for (int at = 0; at < 999; at += 3) {
            shapes[at] = new Shape();
            shapes[at + 1] = new Dot();
            shapes[at + 2] = new Bar();
        }
        long[] numbers = new long[1 << 17];
        for (int left = 30000; ; left--) {
            if (left == 0) stopAt(kind);
            if (kind.equals("stub")) compiledCopy(numbers, left > 0 ? 9 : 1 << 16);
            else compiledAreas(left > 0 ? new Shape[] {shapes[left % 3], new Box()} : shapes);
        }
    }

    static void descend(int depth) {
        if (depth == 0) {
            Thread.yield();
            compiledStop(0);
        }
        descend(depth - 1);
    }

    public static void main(String[] arguments) throws Exception {
        Runnable calls = () -> viaHandle(), frozen = () -> descend(300);
        switch (arguments[0]) {
            case "calls": calls.run();
            case "virtual": ((Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, frozen)).join();
            default: edges(arguments[0]);
        }
    }
}

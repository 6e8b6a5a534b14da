// Busy SECONDS: Busy::Caller spends its time in Busy::Hot, whose loop has a rare call of each kind.
// With 0 seconds, it runs Busy::Endless for a moment instead.
using System;
using System.Runtime.CompilerServices;

static class Busy
{
    const MethodImplOptions Kept = MethodImplOptions.NoInlining | MethodImplOptions.AggressiveOptimization;
    static long sink;

    [MethodImpl(Kept)]
    static long Hot(long x, Func<long, long> indirect)
    {
        for (int round = 0; round < 200000; round++)
        {
            x = x * 31 + (x >> 3);
            if (round % 65536 == 0)
            {
                x += indirect(x) + (long)Math.Cbrt(round);
            }
        }
        return x;
    }

    [MethodImpl(Kept)]
    static void Caller() => sink += Hot(sink, x => x + 1);

    // One long call, which the runtime replaces while it runs.
    static void Endless(long end)
    {
        for (long round = 0; round % 100000 != 0 || Environment.TickCount64 < end; round++)
        {
            sink = sink * 31 + round;
        }
    }

    static void Main(string[] arguments)
    {
        if (arguments[0] == "0")
        {
            Endless(Environment.TickCount64 + 500);
        }
        Caller();
        Console.WriteLine("ready");
        for (long end = Environment.TickCount64 + int.Parse(arguments[0]) * 1000; Environment.TickCount64 < end;)
        {
            Caller();
        }
    }
}

// Calls MODE: runs one mode for ever, and prints a line once it is warm.
// A comment at the end of a line is a mark by which the tests find that line.
using System;
using System.Collections.Generic;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading.Tasks;
using static System.Runtime.CompilerServices.MethodImplOptions;

namespace Market;

struct Price : IComparable<Price>
{
    public long Cents;

    [MethodImpl(NoInlining)]
    public int CompareTo(Price other) => Cents.CompareTo(other.Cents);
}

class Shelf<TItem>
{
    public class Row
    {
        [MethodImpl(NoInlining)]
        public void Order<TKey>(List<TItem> items) => new List<TItem>(items).Sort();
    }
}

class Shop
{
    [MethodImpl(NoInlining)]
    public long Report(long x)
    {
        x += 1;
        return Total(x) + 1; // report
    }

    [MethodImpl(NoInlining)]
    long Total(long x)
    {
        x += 1;
        return Calls.Spin(x) + 1; // total
    }

    public async Task LoadAsync()
    {
        await Task.CompletedTask;
        Func<long, long> price = [MethodImpl(NoInlining)] (x) => Calls.Spin(x) + 1;
        try { throw new InvalidOperationException(); }
        catch (InvalidOperationException) { for (int round = 0; round < 50; round++) Calls.sink = price(Calls.sink); }
    }
}

static class Calls
{
    public static long sink;
    static int generation;
    static readonly Shop shop = new();
    static readonly List<Price> prices = new();
    static readonly string[] words = new string[2000];

    [MethodImpl(NoInlining)]
    public static long Spin(long x)
    {
        int rounds = 100000;
        do { x = x * 31 + (x >> 3); } while (--rounds > 0); // spin
        return x;
    }

    [MethodImpl(NoInlining)]
    static void Chain() => sink = shop.Report(sink); // chain

    [MethodImpl(NoInlining)] static long Left(long x) => x + 1;
    [MethodImpl(NoInlining)] static long Right(long x) => x ^ 5;
    [MethodImpl(NoInlining)] static long Lefts(long x) => Left(x) + x;
    [MethodImpl(NoInlining)] static long Rights(long x) => Right(x) + Right(x + 1) + Right(x + 2) * x;

    // Its callees are so short that most samples are in a prologue or an epilogue, and some have no frame pointer.
    [MethodImpl(NoInlining)]
    static void Edges()
    {
        for (int round = 0; round < 100000; round++) sink = Rights(Lefts(sink));
    }

    // One long call, which the runtime replaces while it runs.
    [MethodImpl(NoInlining)]
    static void Endless()
    {
        Console.WriteLine("ready");
        for (long round = 0; ; round++) sink = round % 1000 == 0 ? Spin(sink) : sink * 31 + round; // endless
    }

    [DllImport("calls")]
    static extern unsafe long visit(delegate* unmanaged<long, long> callback);

    [UnmanagedCallersOnly]
    static long Callback(long x) => Spin(x) + 1;

    [MethodImpl(NoInlining)]
    static unsafe void Native() => sink = visit(&Callback);

    [MethodImpl(NoInlining)]
    static void Words() => Array.Sort((string[])words.Clone(), StringComparer.OrdinalIgnoreCase);

    [MethodImpl(NoInlining)] static long Even(Func<long, long> work) => work(sink) + 1;
    [MethodImpl(NoInlining)] static long Odd(Func<long, long> work) => work(sink) + 2;

    // Each method runs for 10 ms. It is then freed, and the next one may get its addresses.
    static void Churn()
    {
        var method = new DynamicMethod($"made{++generation:D6}", typeof(long), [typeof(long)], typeof(Calls));
        var code = method.GetILGenerator();
        code.Emit(OpCodes.Ldarg_0);
        code.Emit(OpCodes.Call, typeof(Calls).GetMethod("Spin"));
        code.Emit(OpCodes.Neg);
        code.Emit(OpCodes.Ret);
        var work = method.CreateDelegate<Func<long, long>>();
        for (var end = DateTime.UtcNow.AddMilliseconds(10); DateTime.UtcNow < end;) sink = generation % 2 == 0 ? Even(work) : Odd(work);
        if (generation % 3 != 0) return;
        GC.Collect();
        GC.WaitForPendingFinalizers();
    }

    static void Main(string[] arguments)
    {
        for (int index = 0; index < words.Length; index++)
        {
            prices.Add(new Price { Cents = index * 7919 % 2003 });
            words[index] = "word" + index * 7919 % 2003;
        }
        Action work = arguments[0] switch
        {
            "edges" => Edges,
            "endless" => Endless,
            "native" => Native,
            "words" => Words,
            "churn" => Churn,
            "generic" => () => new Shelf<Price>.Row().Order<string>(prices),
            "async" => () => shop.LoadAsync().Wait(),
            _ => Chain,
        };
        for (long end = Environment.TickCount64 + 400; Environment.TickCount64 < end;) work();
        Console.WriteLine("ready");
        while (true) work(); // top
    }
}

<?php
// Sleeps in a method. The native array_map calls back into the script, so the evaluator runs twice.
declare(strict_types=1);

class Worker
{
    public static function rest(int $seconds): int
    {
        return sleep($seconds);
    }
}

function callback(int $seconds): int
{
    return Worker::rest($seconds) + 1;
}

function serve(): void
{
    array_map('callback', [3600]);
}

echo "ready\n";
serve();

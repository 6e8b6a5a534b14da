# Sleeps in a sub. The native `sort` calls back into the script, so the evaluator runs again.
sub Worker::rest {
    sleep $_[0];
}

sub serve {
    my @sorted = sort { Worker::rest($a) } 3600, 3600;
    return;
}

$| = 1;
print "ready\n";
serve();
